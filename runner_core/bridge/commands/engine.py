"""Starting an engine or a server from the command line's flags."""

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import psutil
from vllm import LLM, EngineArgs, SamplingParams
from vllm.multimodal.media import ImageMediaIO
from vllm.platforms import current_platform
from vllm.renderers import ChatParams
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.exceptions import EngineDeadError

from runner_core.bridge.class_paths import CORRECTED, METRICS, SERVER_GUARD
from runner_core.bridge.config.arguments import engine_args
from runner_core.bridge.config.traits import select
from runner_core.bridge.platforms import cuda as cuda_platform
from runner_core.profile.reading import ProfileSource
from runner_strategies import Refusal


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


def _spawn_on_an_accelerator() -> None:
    """A device's runtime does not survive a fork. `vllm serve` chooses spawn too; on a CPU, a fork starts sooner."""
    if current_platform.device_name != "cpu":
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


def engine_flags(model: str, profile: ProfileSource, flags: Sequence[str]) -> dict[str, Any]:
    """Engine arguments from vLLM's own flags and a profile."""
    parser = EngineArgs.add_cli_args(_Parser())
    given = _given(parser.parse_args(list(flags)), parser.parse_args([]))
    return _arguments(profile, **{**given, "model": model})


def serve(model: str, profile: ProfileSource, flags: Sequence[str]) -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand

    _spawn_on_an_accelerator()
    command, parser = ServeSubcommand(), _Parser()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", model, *flags])
    parsed.host = parsed.host or "127.0.0.1"
    arguments = _arguments(profile, **{**_given(parsed, parser.parse_args(["serve", model])), "model": model})
    # Here a refusal is one line; in the engine's process it would be a traceback.
    cuda_platform.adopt(config := EngineArgs(**arguments).create_engine_config())
    select(config)
    parsed.middleware = list(dict.fromkeys([*parsed.middleware, SERVER_GUARD, METRICS]))
    vars(parsed).update(arguments)
    command.validate(parsed)
    try:
        command.cmd(parsed)
    except EngineDeadError:
        raise SystemExit("runner-core: the engine died; the log above says why") from None
    except psutil.NoSuchProcess as error:
        # Once asked to stop, vLLM describes any other process on its port, and fails if that one has just ended.
        if not isinstance(error.__context__, asyncio.CancelledError):
            raise


def start(arguments: dict[str, Any]) -> LLM:
    _spawn_on_an_accelerator()
    return LLM(**arguments)


def image_part(path: Path) -> dict[str, Any]:
    try:
        return {"type": "image_pil", "image_pil": ImageMediaIO().load_file(path).media}
    except (OSError, ValueError) as error:
        raise Refusal(f"--image {path} cannot be read as an image: {error}") from error


def _engine_input(llm: LLM, prompt: str, images: Sequence[dict[str, Any]], chat: bool) -> Any:
    tokenizer: Any = llm.get_tokenizer()
    if images:
        if not llm.model_config.supports_multimodal_inputs:
            raise Refusal(f"{llm.model_config.model} takes no images")
        turn: Any = [{"role": "user", "content": [*images, {"type": "text", "text": prompt}]}]
        return llm.renderer.render_chat([turn], ChatParams(chat_template_kwargs={"add_generation_prompt": True}))[1][0]
    if chat and tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=True, return_dict=False)
    else:
        ids = tokenizer.encode(prompt)
    return {"type": "token", "prompt_token_ids": ids}


def stream(
    llm: LLM, prompts: Sequence[str], *, chat: bool, images: Sequence[dict[str, Any]] = (), **sampling: Any
) -> Iterator[tuple[int, str, int, bool]]:
    """(prompt's index, new text, new tokens, finished) as they come. All prompts run together."""
    params = SamplingParams(output_kind=RequestOutputKind.DELTA, **sampling)
    for index, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(index), _engine_input(llm, prompt, images, chat), params)
    while llm.llm_engine.has_unfinished_requests():
        output: Any
        for output in llm.llm_engine.step():
            index, answer = int(output.request_id), output.outputs[0]
            if answer.finish_reason == "error":
                raise Refusal(f"prompt {index + 1}: {answer.stop_reason}")
            yield index, answer.text, len(answer.token_ids), output.finished
