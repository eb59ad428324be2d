"""Tuneyard: Prefect pipelines that fine-tune Hugging Face models and keep them fresh."""

import os

# The libraries read these when they are first imported, so they are set before any other module of ours runs.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "WANDB_ERROR_REPORTING": "false",
    # Prefect's embedded server is off in a custom profile, and can take longer to start than the 20 s it gets.
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
}.items():
    os.environ.setdefault(_name, _value)
