"""Calls that vLLM's own worker answers and ours refuses. A refused call leaves the engine running."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn, TypeVar

from vllm.v1.engine.core import EngineCore

from runner_core.bridge.class_paths import WORKER
from runner_strategies import Refusal

Class = TypeVar("Class", bound=type)
SLEEP = "sleep mode"
REFUSED_CALLS = {
    SLEEP: ("sleep", "wake_up", "discard"),
    "process checkpoints": ("checkpoint_prepare", "checkpoint_restore"),
    "LoRA": ("add_lora", "remove_lora", "pin_lora"),
    "changing weights while serving": (
        *("reload_weights", "reset_weights", "update_config", "update_weights", "finish_weight_update"),
        *("start_weight_update", "start_draft_weight_update"),
        *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
    ),
    "reading weights back once they are packed": (
        *("save_sharded_state", "save_tensorized_model", "compute_weight_checksums"),
    ),
    "elastic expert parallelism": ("elastic_ep_execute",),
    "fault tolerance": ("handle_ft_command",),
}


class UnsupportedCall(Refusal, NotImplementedError):
    """A call to a feature that our worker lacks."""


def _refuse(name: str, feature: str) -> NoReturn:
    raise UnsupportedCall(f"runner-core does not support {feature} ({name})")


def _refusing(name: str, feature: str) -> Callable[..., None]:
    def method(worker: Any, /, *_: Any, **__: Any) -> None:
        # Only the last rank raises. An executor may stop reading replies at the first error, and would then
        # mistake the unread replies for those of its next call.
        if worker.rank == worker.parallel_config.world_size - 1:
            _refuse(name, feature)

    return method


def refusing_calls(worker: Class) -> Class:
    """A class decorator that gives the worker a refusing method for each of `REFUSED_CALLS`."""
    for feature, names in REFUSED_CALLS.items():
        for name in names:
            setattr(worker, name, _refusing(name, feature))
    return worker


@cache
def refuse_sleep_before_pausing() -> None:
    """Wraps `EngineCore.sleep`, so that the refusal comes first.

    vLLM aborts every request and pauses before it asks the worker to sleep. If the worker then refuses, the engine
    stays paused. vLLM has no hook before the pause. An engine with another worker sleeps as usual.
    """
    sleep = EngineCore.sleep

    @wraps(sleep)
    def checked(engine: EngineCore, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        if level >= 1 and engine.vllm_config.parallel_config.worker_cls == WORKER:  # level 0 only pauses
            _refuse("sleep", SLEEP)
        return sleep(engine, level, *args, **kwargs)

    EngineCore.sleep = checked  # type: ignore[method-assign, assignment]
