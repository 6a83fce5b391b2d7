"""An engine that answers one set of prompts, and is no larger than they need.

It uses `LLMEngine` directly, because `LLM` also imports and warms up the chat and pooling APIs.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import VllmConfig
from vllm.multimodal.media import ImageMediaIO
from vllm.renderers import ChatParams
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.usage.usage_lib import UsageContext

from runner_core.bridge.commands.engine import spawn_on_an_accelerator
from runner_core.bridge.config.given_flags import graph_flags_among
from runner_strategies import Refusal

MOST_PROMPTS_AT_ONCE = 256


def image_part(path: Path) -> dict[str, Any]:
    """An image file, as a part of a chat message."""
    try:
        return {"type": "image_pil", "image_pil": ImageMediaIO().load_file(path).media}
    except (OSError, ValueError) as error:
        raise Refusal(f"--image {path} cannot be read as an image: {error}") from error


def _without_prefill_graphs(arguments: dict[str, Any]) -> dict[str, Any]:
    """Capturing a graph costs more than one eager prefill. Any choice that the user made about graphs stays."""
    extra = arguments["additional_config"]
    profile = extra["runner_profile"]
    if profile["graph"] or arguments.get("enforce_eager") or graph_flags_among(arguments):
        return arguments
    profile = {**profile, "graph": {"mode": "full_decode_only"}}
    return {**arguments, "additional_config": {**extra, "runner_profile": profile}}


class Generation:
    """The constructor reads the configuration and the tokenizer. `start` loads the model, and `stream` runs it."""

    def __init__(
        self, arguments: dict[str, Any], prompts: Sequence[str], images: Sequence[dict[str, Any]], *, chat: bool
    ) -> None:
        spawn_on_an_accelerator()
        defaults = {"max_num_seqs": min(len(prompts), MOST_PROMPTS_AT_ONCE), "renderer_num_workers": 1}
        engine_args = EngineArgs(**{**defaults, **_without_prefill_graphs(arguments)})
        self.config: VllmConfig = engine_args.create_engine_config(UsageContext.LLM_CLASS)
        self._prompts, self._images = prompts, images
        self._length_is_given = "max_model_len" in arguments
        model = self.config.model_config
        if self.config.parallel_config.data_parallel_size > 1:
            raise Refusal("--data-parallel-size needs a server; use `runner-core serve`")
        if images and not model.supports_multimodal_inputs:
            raise Refusal(f"{model.model} takes no images")
        self._token_ids = [] if images else [self._tokenize(prompt, chat) for prompt in prompts]

    def _tokenize(self, prompt: str, chat: bool) -> Any:
        tokenizer: Any = cached_tokenizer_from_config(self.config.model_config)
        if tokenizer is None:
            raise Refusal("a prompt needs the tokenizer; drop --skip-tokenizer-init")
        if chat and tokenizer.chat_template:
            turn = [{"role": "user", "content": prompt}]
            return tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=True, return_dict=False)
        return tokenizer.encode(prompt)

    def start(self, max_tokens: int) -> None:
        """Starts an engine whose longest request is the longest prompt and `max_tokens`. That sizes the KV cache."""
        model = self.config.model_config
        # vLLM plans a multimodal model's encoder for its largest input, which must fit a request.
        if not (self._length_is_given or model.supports_multimodal_inputs):
            model.max_model_len = min(model.max_model_len, max(map(len, self._token_ids)) + max_tokens)
        # vLLM would copy the tokenizer for each of a server's threads. Here only one thread uses it.
        with patch("vllm.renderers.base.maybe_make_thread_pool", lambda tokenizer, *_: tokenizer, create=True):
            self.engine = LLMEngine.from_vllm_config(self.config, UsageContext.LLM_CLASS, disable_log_stats=True)

    def _with_images(self, prompt: str) -> Any:
        turn: Any = [{"role": "user", "content": [*self._images, {"type": "text", "text": prompt}]}]
        params = ChatParams(chat_template_kwargs={"add_generation_prompt": True})
        return self.engine.renderer.render_chat([turn], params)[1][0]

    def stream(self, **sampling: Any) -> Iterator[tuple[int, str, int, bool]]:
        """Yields (prompt's index, new text, new tokens, finished) as they come. All prompts run together."""
        params = SamplingParams(output_kind=RequestOutputKind.DELTA, **sampling)
        inputs: Any = [{"type": "token", "prompt_token_ids": ids} for ids in self._token_ids]
        for index, each in enumerate(inputs or map(self._with_images, self._prompts)):
            self.engine.add_request(str(index), each, params)
        while self.engine.has_unfinished_requests():
            output: Any
            for output in self.engine.step():
                index, answer = int(output.request_id), output.outputs[0]
                if answer.finish_reason == "error":
                    raise Refusal(f"prompt {index + 1}: {answer.stop_reason}")
                yield index, answer.text, len(answer.token_ids), output.finished
