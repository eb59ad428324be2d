"""The checks and the race of `tuneyard doctor`. They need no network and no Prefect."""
