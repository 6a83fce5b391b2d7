"""Gives our scheduler to an engine that has our worker. Without it, one failed request stops the whole engine."""

import logging
from typing import TYPE_CHECKING, Any

from runner_core.bridge.class_paths import CORRECTED, SCHEDULER
from runner_strategies import Refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig

OURS = SCHEDULER, CORRECTED
# The user's own scheduler class is kept in this attribute of vLLM's config, which travels to the engine's process.
USERS_OWN = "_runner_core_base"

# vLLM warns about every custom scheduler. The user did not choose ours, so that warning is hidden.
logging.getLogger("vllm.config.scheduler").addFilter(lambda record: record.args not in [(name,) for name in OURS])


def _named_class(config: "VllmConfig") -> Any:
    from vllm.utils.import_utils import resolve_obj_by_qualname

    named = config.scheduler_config.scheduler_cls
    return resolve_obj_by_qualname(named) if isinstance(named, str) else named


def _extends(named: Any, base: type) -> bool:
    return isinstance(named, type) and issubclass(named, base)


def has_our_scheduler(config: "VllmConfig") -> bool:
    """Whether the engine's scheduler will read the failures that our worker reports."""
    if config.scheduler_config.scheduler_cls in OURS:
        return True
    from runner_core.bridge.scheduler.failing import FailsRequests

    return _extends(_named_class(config), FailsRequests)


def use_our_scheduler(config: "VllmConfig") -> None:
    """Names our scheduler in the configuration.

    If the user named a subclass of vLLM's scheduler, ours will inherit from it. Any other scheduler stays as it is.
    """
    settings = config.scheduler_config
    if settings.scheduler_cls is None:
        settings.scheduler_cls = CORRECTED
    elif not has_our_scheduler(config):
        from vllm.v1.core.sched.scheduler import Scheduler

        if _extends(named := _named_class(config), Scheduler):
            setattr(settings, USERS_OWN, named)
            settings.scheduler_cls = CORRECTED


def users_scheduler(config: "VllmConfig") -> type | None:
    """The class that `use_our_scheduler` replaced, if any."""
    return getattr(config.scheduler_config, USERS_OWN, None)


def _needs_corrections(config: "VllmConfig") -> bool:
    if config.scheduler_config.async_scheduling:
        return bool(config.kv_transfer_config and config.kv_transfer_config.kv_load_failure_policy == "recompute")
    return bool(config.speculative_config and config.parallel_config.pipeline_parallel_size > 1)


def settle_scheduler_from_worker(config: "VllmConfig") -> None:
    """Chooses the scheduler on vLLM's CUDA platform, where we have no hook on the configuration.

    A worker in the engine's process shares its configuration, and starts before the scheduler. Other workers have
    a copy, so all they can do is refuse the flags that would go wrong with vLLM's scheduler.
    """
    if config.parallel_config.distributed_executor_backend == "uni":
        use_our_scheduler(config)
    elif config.scheduler_config.scheduler_cls is None and _needs_corrections(config):
        raise Refusal(f"on vLLM's CUDA platform, these flags also need --scheduler-cls {CORRECTED}")
