"""What must happen in vLLM's engine around a call to our worker. It has no hooks there, so its methods are wrapped.

An engine with another worker behaves as usual.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.v1.engine.core import EngineCore

from runner_core.bridge.class_paths import WORKER
from runner_core.bridge.refused_calls import SLEEP, refuse

REPLACE_WEIGHTS = "reload_weights", "finish_weight_update"


def forget_prefixes(scheduler: Any) -> None:
    """For when weights have changed. Running requests keep their blocks, but share them no more."""
    if scheduler.has_unfinished_requests() or not scheduler.reset_prefix_cache(reset_connector=True):
        scheduler.kv_cache_manager.evict_blocks(set(range(scheduler.kv_cache_config.num_blocks)))


def _sleep(original: Callable[..., Any], engine: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
    """vLLM aborts every request and pauses before it asks the worker. After a refusal, it would stay paused."""
    if level >= 1 and not engine.vllm_config.model_config.enable_sleep_mode:  # level 0 only pauses
        refuse("sleep", SLEEP)
    return original(engine, level, *args, **kwargs)


def _collective_rpc(original: Callable[..., Any], engine: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    answers = original(engine, method, *args, **kwargs)
    if method in REPLACE_WEIGHTS:
        forget_prefixes(engine.scheduler)
    return answers


def _add_lora(original: Callable[..., Any], engine: Any, lora_request: Any) -> Any:
    """A block's hash has the adapter's name and path, but says nothing of the file's contents."""
    is_loaded = original(engine, lora_request)
    if lora_request.load_inplace:
        forget_prefixes(engine.scheduler)
    return is_loaded


def _remove_lora(original: Callable[..., Any], engine: Any, lora_id: int) -> Any:
    """The name and the path may come back with other contents."""
    if was_loaded := original(engine, lora_id):
        forget_prefixes(engine.scheduler)
    return was_loaded


def _wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(engine: EngineCore, /, *args: Any, **kwargs: Any) -> Any:
        if engine.vllm_config.parallel_config.worker_cls == WORKER:
            return around(original, engine, *args, **kwargs)
        return original(engine, *args, **kwargs)

    return method


@cache
def wrap_engine_calls() -> None:
    """Wraps the engine's methods, once in each process."""
    wrappers: dict[str, Callable[..., Any]] = {
        "sleep": _sleep,
        "collective_rpc": _collective_rpc,
        "add_lora": _add_lora,
        "remove_lora": _remove_lora,
    }
    for name, around in wrappers.items():
        setattr(EngineCore, name, _wrapped(getattr(EngineCore, name), around))
