"""Puts recipes on a Prefect server: work pools, deployments, schedules, and the automations that resume a crash."""
