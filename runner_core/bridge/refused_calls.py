"""Calls that vLLM's own worker answers. Ours passes them to a plugin's extension, and otherwise refuses them.

A call that is refused or fails leaves the engine running.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch

from runner_strategies import Refusal

Class = TypeVar("Class", bound=type)
SLEEP = "sleep mode without --enable-sleep-mode"
REFUSED_CALLS = {
    SLEEP: ("sleep", "wake_up", "discard"),
    "process checkpoints": ("checkpoint_prepare", "checkpoint_restore"),
    "LoRA without --enable-lora": ("add_lora", "remove_lora", "pin_lora"),
    "weight transfer without --weight-transfer-config": (
        *("start_weight_update", "update_weights", "finish_weight_update"),
        *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
    ),
    "sending weights to the drafter alone": ("start_draft_weight_update",),
    "zeroing the weights or changing the configuration while serving": ("reset_weights", "update_config"),
    "reading weights back once they are packed": (
        *("save_sharded_state", "save_tensorized_model", "compute_weight_checksums"),
    ),
    "elastic expert parallelism": ("elastic_ep_execute",),
    "fault tolerance": ("handle_ft_command",),
}
# Without an extension that has one of these, there is nothing to do or to report. Each makes the answer for that case.
IDLE_CALLS: dict[str, Callable[[], object]] = {
    "list_loras": set,
    "get_supported_tasks": lambda: ("generate",),
    **dict.fromkeys(("reset_encoder_cache", "flush_aux_output", "release_late_interaction_query_cache"), lambda: None),
}


class UnsupportedCall(Refusal, NotImplementedError):
    """A call to a feature that our worker lacks."""


def refuse(name: str, feature: str) -> NoReturn:
    raise UnsupportedCall(f"runner-core does not support {feature} ({name})")


def _raises_for_all(worker: Any) -> bool:
    """Only the last rank raises a call's error.

    An executor may stop reading replies at the first error, and would then mistake the unread replies for those of its
    next call.
    """
    return bool(worker.rank == worker.parallel_config.world_size - 1)


def on_all_ranks(worker: Any, call: Callable[[], Any]) -> Any:
    """Makes a call that may fail on any rank. One rank raises the first error."""
    answer, error = None, None
    try:
        with torch.inference_mode():
            answer = call()
    except Exception as own:
        error = own
    problem = worker.selection.ranks.first_problem(error and (str(error) or repr(error)))
    if problem and _raises_for_all(worker):
        raise error or Refusal(problem)
    return answer


def _delegating(name: str, otherwise: Callable[[], object]) -> Callable[..., Any]:
    def method(worker: Any, /, *arguments: Any, **keywords: Any) -> Any:
        answer = next((getattr(each, name) for each in worker.extensions if hasattr(each, name)), None)
        if answer is not None:
            return on_all_ranks(worker, partial(answer, *arguments, **keywords))
        # Every rank has the same extensions, so a refusal needs no collective.
        return otherwise() if name in IDLE_CALLS or _raises_for_all(worker) else None

    return method


def refusing_calls(worker: Class) -> Class:
    """A class decorator that gives the worker a method for each of `REFUSED_CALLS` and `IDLE_CALLS`."""
    refusals = {name: partial(refuse, name, feature) for feature, names in REFUSED_CALLS.items() for name in names}
    answers: dict[str, Callable[[], object]] = {**refusals, **IDLE_CALLS}
    for name, otherwise in answers.items():
        setattr(worker, name, _delegating(name, otherwise))
    return worker
