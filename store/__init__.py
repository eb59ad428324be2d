"""Run folders, the registry, reports, model cards and Hub releases."""
