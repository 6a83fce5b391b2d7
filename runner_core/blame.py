"""Wraps calls into plugins, so that errors name the plugin and time is counted for each one."""

from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from torch.autograd import profiler

from runner_strategies import Refusal

Result = TypeVar("Result")


class PluginError(Refusal):
    """A plugin raised an error or broke its contract. `place` is the hook or method in which it did."""

    def __init__(self, plugin: str, place: str, problem: object) -> None:
        super().__init__(plugin, place, problem if isinstance(problem, str) else _described(problem))

    def __str__(self) -> str:
        return "plugin '{}' failed in {}: {}".format(*self.args)


def _described(error: object) -> str:
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"


def blamed(plugin: str, place: str, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
    """Calls a plugin's function at start-up, and turns an unexpected error into a `PluginError`.

    A `Refusal` passes through unchanged, because its message is already written for the user.
    """
    try:
        return function(*arguments, **keywords)
    except Refusal:
        raise
    except Exception as error:
        raise PluginError(plugin, place, error) from error


def timed_hook(
    plugin: str, hook: str, function: Callable[..., Result], seconds: Counter[tuple[str, str]]
) -> Callable[..., Result]:
    """Wraps a hook implementation, so that its errors become `PluginError` and its time is added to `seconds`.

    While torch's profiler runs, each call also gets a span.
    """
    key, span = (plugin, hook), f"{hook}: {plugin}"

    def call(*arguments: Any, **keywords: Any) -> Result:
        started = perf_counter()
        try:
            if not profiler._is_profiler_enabled:
                return function(*arguments, **keywords)
            with profiler.record_function(span):
                return function(*arguments, **keywords)
        except PluginError:  # it already names a plugin that this one called, as through a draft model
            raise
        except Exception as error:
            raise PluginError(plugin, hook, error) from error
        finally:
            seconds[key] += perf_counter() - started  # type: ignore[assignment]

    return call
