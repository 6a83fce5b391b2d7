"""The paths that users give to --scheduler-cls."""

from runner_core.bridge.scheduler.corrections import AsyncCorrectedScheduler as AsyncCorrected
from runner_core.bridge.scheduler.corrections import CorrectedScheduler as Corrected
from runner_core.bridge.scheduler.corrections import make_scheduler

__all__ = ["AsyncCorrected", "Corrected", "make_scheduler"]
