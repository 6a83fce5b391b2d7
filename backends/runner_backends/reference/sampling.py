"""An older path to the portable sampler's noise."""

from runner_strategies.portable.sampling import exponential_noise as waits

__all__ = ["waits"]
