"""Prefect tasks: the steps of the pipeline, with their retries, caches and artifacts."""
