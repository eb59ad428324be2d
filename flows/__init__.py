"""The Prefect flows, one for each method, and the record that they return."""

from ..errors import TuneyardError, UserError
from ..store.records import RunResult
from .sft_flow import sft_flow

__all__ = ["RunResult", "TuneyardError", "UserError", "sft_flow"]
