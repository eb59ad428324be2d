"""The Prefect flows, for each method, sweeps, retraining and changing a release, and the records that they return."""

from ..errors import TuneyardError, UserError
from ..store.comparisons import EvalResult
from ..store.records import RunResult
from ..store.sweeps import SweepResult
from .distill_flow import distill_flow
from .dpo_flow import dpo_flow
from .eval_flow import eval_flow
from .grpo_flow import grpo_flow
from .kto_flow import kto_flow
from .mlm_flow import mlm_flow
from .promote_flow import promote_flow
from .retrain_flow import retrain_flow
from .reward_flow import reward_flow
from .rollback_flow import rollback_flow
from .sft_flow import sft_flow
from .speech_flow import speech_flow
from .sweep_flow import sweep_flow
from .vlm_flow import vlm_flow

__all__ = [
    "EvalResult",
    "RunResult",
    "SweepResult",
    "TuneyardError",
    "UserError",
    "distill_flow",
    "dpo_flow",
    "eval_flow",
    "grpo_flow",
    "kto_flow",
    "mlm_flow",
    "promote_flow",
    "retrain_flow",
    "reward_flow",
    "rollback_flow",
    "sft_flow",
    "speech_flow",
    "sweep_flow",
    "vlm_flow",
]
