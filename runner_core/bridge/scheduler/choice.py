"""Seeing to it that an engine with our worker has our scheduler, without which no request can fail alone."""

import logging
from typing import TYPE_CHECKING, Any

from runner_core.bridge.class_paths import CORRECTED, SCHEDULER
from runner_strategies import Refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig

OURS = SCHEDULER, CORRECTED
USERS_OWN = "_runner_core_base"  # an attribute of the scheduler's config, so that it reaches the engine's process

# vLLM warns of every scheduler that is not its own. The user did not choose these, and can do nothing about it.
logging.getLogger("vllm.config.scheduler").addFilter(lambda record: record.args not in [(name,) for name in OURS])


def _named_class(config: "VllmConfig") -> Any:
    from vllm.utils.import_utils import resolve_obj_by_qualname

    named = config.scheduler_config.scheduler_cls
    return resolve_obj_by_qualname(named) if isinstance(named, str) else named


def _extends(named: Any, base: type) -> bool:
    return isinstance(named, type) and issubclass(named, base)


def has_our_scheduler(config: "VllmConfig") -> bool:
    if config.scheduler_config.scheduler_cls in OURS:
        return True
    from runner_core.bridge.scheduler.failing import FailsRequests

    return _extends(_named_class(config), FailsRequests)


def use_our_scheduler(config: "VllmConfig") -> None:
    """A user's subclass of vLLM's scheduler becomes the base of ours. Any other kind stays as it is."""
    settings = config.scheduler_config
    if settings.scheduler_cls is None:
        settings.scheduler_cls = CORRECTED
    elif not has_our_scheduler(config):
        from vllm.v1.core.sched.scheduler import Scheduler

        if _extends(named := _named_class(config), Scheduler):
            setattr(settings, USERS_OWN, named)
            settings.scheduler_cls = CORRECTED


def users_scheduler(config: "VllmConfig") -> type | None:
    return getattr(config.scheduler_config, USERS_OWN, None)


def _needs_corrections(config: "VllmConfig") -> bool:
    if config.scheduler_config.async_scheduling:
        return bool(config.kv_transfer_config and config.kv_transfer_config.kv_load_failure_policy == "recompute")
    return bool(config.speculative_config and config.parallel_config.pipeline_parallel_size > 1)


def settle_scheduler_from_worker(config: "VllmConfig") -> None:
    """Where no platform of ours has chosen. Only a worker in the engine's own process still can."""
    if config.parallel_config.distributed_executor_backend == "uni":
        use_our_scheduler(config)
    elif config.scheduler_config.scheduler_cls is None and _needs_corrections(config):
        raise Refusal(f"on vLLM's CUDA platform, these flags also need --scheduler-cls {CORRECTED}")
