"""One client request: split into single choices, relayed side by side, and put together again."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from runner_core.proxy.body import single_choices
from runner_core.proxy.errors import Json
from runner_core.proxy.relay import Headers, Relay
from runner_core.proxy.reply import DONE, Reply

T = TypeVar("T")


async def _side_by_side(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first error cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _blanked(part: Json, keys: Iterable[str]) -> Json:
    return {**part, **{key: None for key in keys if key in part}}


def _says_something(choice: Json) -> bool:
    """Because the proxy asks for token ids, vLLM also sends the chat chunks that its parser holds back."""
    said = [choice.get(key) for key in ("finish_reason", "logprobs", "token_ids")]
    return "delta" not in choice or any([*said, *choice["delta"].values()])


class Exchange:
    def __init__(self, relay: Relay, body: Json) -> None:
        self._relay = relay
        self._choices = single_choices(body)
        self._choices_per_prompt = body.get("n") or 1
        unasked = [] if body.get("return_token_ids") else ["token_ids", "prompt_token_ids"]
        self._hidden = ["kv_transfer_params", *unasked]
        self._identity: Json = {}  # the first chunk's id and time, which all later ones repeat

    async def whole(self) -> tuple[Json, Headers]:
        results = await _side_by_side(map(self._relay.whole, self._choices))
        answers = [answer for answer, _ in results]
        choices = [self._as_asked(index, answer["choices"][0]) for index, answer in enumerate(answers)]
        return {**self._summary(answers), "choices": choices}, results[0][1]

    async def stream(self, reply: Reply) -> None:
        closing = await _side_by_side(self._stream_choice(index, reply) for index in range(len(self._choices)))
        if all(closing):
            await reply.send({**self._summary(closing), **self._identity})
        await reply.write(DONE)

    async def _stream_choice(self, index: int, reply: Reply) -> Json:
        async def send(chunk: Json, headers: Headers) -> None:
            self._identity = self._identity or {key: chunk[key] for key in ("id", "created") if key in chunk}
            if _says_something(choice := self._as_asked(index, chunk["choices"][0])):
                await reply.send({**_blanked(chunk, self._hidden), **self._identity, "choices": [choice]}, headers)

        return await self._relay.stream(self._choices[index], send, reply.write)

    def _as_asked(self, index: int, choice: Json) -> Json:
        return {**_blanked(choice, self._hidden), "index": index}

    def _summary(self, answers: list[Json]) -> Json:
        """The first choice's answer, with the usage of all. As in vLLM, timings are given for a lone choice only."""
        usages = [answer["usage"] for answer in answers]
        prompt = sum(usage["prompt_tokens"] for usage in usages[:: self._choices_per_prompt])
        completion = sum(usage["completion_tokens"] for usage in usages)
        total = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        if details := usages[0].get("completion_tokens_details"):
            reasoning = sum(usage["completion_tokens_details"]["reasoning_tokens"] for usage in usages)
            total["completion_tokens_details"] = {**details, "reasoning_tokens": reasoning}
        hidden = [*self._hidden, "metrics"] if len(answers) > 1 else self._hidden
        return {**_blanked(answers[0], hidden), "usage": {**usages[0], **total}}
