"""Starting an engine or a server from the command line's flags."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import psutil
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.exceptions import EngineDeadError

from runner_core.bridge.class_paths import CORRECTED, METRICS, SERVER_GUARD
from runner_core.bridge.config.arguments import engine_args
from runner_core.bridge.config.traits import select
from runner_core.bridge.platforms import cuda as cuda_platform
from runner_core.profile.reading import ProfileSource
from runner_strategies import Refusal

if TYPE_CHECKING:
    from vllm import LLM


class _Parser(FlexibleArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (vLLM's flags go after the model or prompt)")


def _given(parsed: Namespace, defaults: Namespace) -> dict[str, Any]:
    names = [field.name for field in fields(EngineArgs) if hasattr(defaults, field.name)]
    return {name: getattr(parsed, name) for name in names if getattr(parsed, name) != getattr(defaults, name)}


def _arguments(profile: ProfileSource, **given: Any) -> dict[str, Any]:
    """On CUDA no platform of ours chooses the scheduler, so the commands do."""
    arguments = engine_args(profile, **given)
    return {"scheduler_cls": CORRECTED, **arguments} if current_platform.is_cuda() else arguments


def spawn_on_an_accelerator() -> None:
    """A device's runtime does not survive a fork. `vllm serve` chooses spawn too; on a CPU, a fork starts sooner."""
    if current_platform.device_name != "cpu":
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


def engine_flags(model: str, profile: ProfileSource, flags: Sequence[str]) -> dict[str, Any]:
    """Engine arguments from vLLM's own flags and a profile."""
    parser = EngineArgs.add_cli_args(_Parser())
    given = _given(parser.parse_args(list(flags)), parser.parse_args([]))
    return _arguments(profile, **{**given, "model": model})


def prepare_server(model: str, profile: ProfileSource, flags: Sequence[str]) -> Callable[[], None]:
    """Checks a server's flags, and returns the function that runs it."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    spawn_on_an_accelerator()
    command, parser = ServeSubcommand(), _Parser()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", model, *flags])
    parsed.host = parsed.host or "127.0.0.1"
    arguments = _arguments(profile, **{**_given(parsed, parser.parse_args(["serve", model])), "model": model})
    # Here a refusal is one line; in the engine's process it would be a traceback.
    config = EngineArgs(**arguments).create_engine_config()
    cuda_platform.adopt(config)
    select(config)
    parsed.middleware = list(dict.fromkeys([*parsed.middleware, SERVER_GUARD, METRICS]))
    vars(parsed).update(arguments)
    command.validate(parsed)
    return partial(_serve, command.cmd, parsed)


def _serve(run: Callable[[Namespace], None], parsed: Namespace) -> None:
    try:
        run(parsed)
    except EngineDeadError:
        raise SystemExit("runner-core: the engine died; the log above says why") from None
    except psutil.NoSuchProcess as error:
        # Once asked to stop, vLLM describes any other process on its port, and fails if that one has just ended.
        if not isinstance(error.__context__, asyncio.CancelledError):
            raise


def start(arguments: dict[str, Any]) -> "LLM":
    from vllm import LLM  # slow to import, and only some commands use it

    spawn_on_an_accelerator()
    return LLM(**arguments)
