"""The one sampler, for rollouts and for evaluation. An answer depends on its prompt and its seed, not on its batch."""

from .sampler import sample
from .settings import Sample, Sampling, sample_seed

__all__ = ["Sample", "Sampling", "sample", "sample_seed"]
