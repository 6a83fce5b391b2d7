"""One client request: split into single choices, relayed side by side, and put together again."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from runner_core.proxy.relay import Relay
from runner_core.proxy.transcript import Transcript
from runner_core.proxy.upstream import Json, RequestError

MAX_CHOICES = 128
OURS_TO_SET = ("kv_transfer_params", "ec_transfer_params", "runner_")


def checked(body: Any) -> Json:
    """The request without transfer and resume parameters, which would let a client aim a server at any address."""
    if not isinstance(body, dict):
        raise RequestError(400, "the request must be a JSON object")
    for key, kind in {"n": int, "seed": int, "vllm_xargs": dict, "stream_options": dict, "stream": bool}.items():
        if body.get(key) is not None and type(body[key]) is not kind:
            raise RequestError(400, f"{key} must be of type {kind.__name__}")
    extra = {key: value for key, value in (body.get("vllm_xargs") or {}).items() if not key.startswith(OURS_TO_SET)}
    return {**{key: value for key, value in body.items() if not key.startswith(OURS_TO_SET)}, "vllm_xargs": extra}


def needs_one_server(body: Json) -> bool:
    """These read the prompt's own logits, or hide the tokens from which a request is resumed."""
    asked = [body.get(key) is not None for key in ("prompt_logprobs", "prompt_logprob_token_ids")]
    return any([*asked, body.get("echo"), body.get("use_beam_search"), body.get("include_reasoning") is False])


def _single_choices(body: Json) -> list[Json]:
    prompt, count = body.get("prompt"), 1 if body.get("n") is None else body["n"]
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = [{"prompt": one} for one in body["prompt"]] if several else [{}]
    if not 1 <= count * len(prompts) <= MAX_CHOICES:
        raise RequestError(400, f"n times the number of prompts must be between 1 and {MAX_CHOICES}")
    seed = body.get("seed")
    shared = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    return [
        {**shared, **one, "n": 1, "seed": None if seed in (None, -1) else body["seed"] + index}  # as vLLM seeds them
        for one in prompts
        for index in range(count)
    ]


class Exchange:
    def __init__(self, relay: Relay, body: Json) -> None:
        self._relay = relay
        self._body = body
        self._choices = _single_choices(body)
        self._transcripts = [Transcript() for _ in self._choices]
        self._usage: list[Json] = [{} for _ in self._choices]
        self._head: Json = {"id": f"{'chatcmpl' if 'messages' in body else 'cmpl'}-{uuid.uuid4().hex}"}

    async def run(self, send: Callable[[Json], Awaitable[None]] | None = None) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(len(self._choices)):
                    group.create_task(self._run_choice(index, send))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if send and (self._body.get("stream_options") or {}).get("include_usage"):
            await send({**self._head, "choices": [], "usage": self._total_usage()})

    async def _run_choice(self, index: int, send: Callable[[Json], Awaitable[None]] | None) -> None:
        continuous = (self._body.get("stream_options") or {}).get("continuous_usage_stats")
        async with aclosing(self._relay.chunks(self._choices[index], self._transcripts[index])) as chunks:
            async for chunk in chunks:
                shared = ["object", "created", "model", "system_fingerprint"]
                shared += ["prompt_token_ids"] if self._body.get("return_token_ids") else []
                self._head = {**{key: chunk[key] for key in shared if key in chunk}, **self._head}
                self._usage[index] = chunk.get("usage") or self._usage[index]
                if send and chunk["choices"]:
                    usage = {"usage": self._usage[index]} if continuous else {}
                    await send({**self._head, "choices": [self._as_asked(index, chunk["choices"][0])], **usage})

    def _as_asked(self, index: int, choice: Json) -> Json:
        hidden = () if self._body.get("return_token_ids") else ("token_ids", "prompt_token_ids")
        return {**{key: value for key, value in choice.items() if key not in hidden}, "index": index}

    def _total_usage(self) -> Json:
        prompt = sum(usage["prompt_tokens"] for usage in self._usage[:: self._body.get("n") or 1])
        completion = sum(len(transcript.tokens) for transcript in self._transcripts)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def whole(self) -> Json:
        choices = [self._as_asked(index, transcript.whole) for index, transcript in enumerate(self._transcripts)]
        for choice in choices:
            if "delta" in choice:
                choice["message"] = choice.pop("delta")
        kind = self._head["object"].removesuffix(".chunk")
        return {**self._head, "object": kind, "choices": choices, "usage": self._total_usage()}
