"""Splits one client request into single choices, relays them concurrently, and joins their answers."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from runner_core.proxy.body import single_choices
from runner_core.proxy.errors import Json
from runner_core.proxy.relay import Headers, Relay
from runner_core.proxy.reply import DONE, Reply

T = TypeVar("T")


async def _run_concurrently(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Returns the jobs' results in order. The first error cancels the other jobs, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _blanked(part: Json, keys: Iterable[str]) -> Json:
    """Returns a copy in which those of `keys` that are present are None."""
    return {**part, **{key: None for key in keys if key in part}}


def _has_content(choice: Json) -> bool:
    """Whether a streamed choice has anything for the client.

    The proxy asks for token ids, so vLLM also sends chat chunks whose text its parser is holding back. Those are empty
    once the ids are removed.
    """
    fields = [choice.get(key) for key in ("finish_reason", "logprobs", "token_ids")]
    return "delta" not in choice or any([*fields, *choice["delta"].values()])


class Exchange:
    """One client request, answered as a single vLLM server would answer it."""

    def __init__(self, relay: Relay, body: Json) -> None:
        self._relay = relay
        self._choices = single_choices(body)
        self._choices_per_prompt = body.get("n") or 1
        not_requested = [] if body.get("return_token_ids") else ["token_ids", "prompt_token_ids"]
        self._hidden_keys = ["kv_transfer_params", *not_requested]
        self._identity: Json = {}  # the first chunk's id and time, which all later ones repeat

    async def complete(self) -> tuple[Json, Headers]:
        """Returns the body and headers of an answer that is not streamed."""
        results = await _run_concurrently(map(self._relay.complete, self._choices))
        answers = [answer for answer, _ in results]
        choices = [self._for_client(index, answer["choices"][0]) for index, answer in enumerate(answers)]
        return {**self._summary(answers), "choices": choices}, results[0][1]

    async def stream(self, reply: Reply) -> None:
        """Streams all choices to the client, then their total usage if the servers sent any, then `[DONE]`."""
        usage_chunks = await _run_concurrently(self._stream_choice(index, reply) for index in range(len(self._choices)))
        if all(usage_chunks):
            await reply.send({**self._summary(usage_chunks), **self._identity})
        await reply.write(DONE)

    async def _stream_choice(self, index: int, reply: Reply) -> Json:
        async def send(chunk: Json, headers: Headers) -> None:
            self._identity = self._identity or {key: chunk[key] for key in ("id", "created") if key in chunk}
            if _has_content(choice := self._for_client(index, chunk["choices"][0])):
                await reply.send({**_blanked(chunk, self._hidden_keys), **self._identity, "choices": [choice]}, headers)

        return await self._relay.stream(self._choices[index], send, reply.write)

    def _for_client(self, index: int, choice: Json) -> Json:
        """Gives a choice its index in the client's request, and blanks the fields that only the proxy asked for."""
        return {**_blanked(choice, self._hidden_keys), "index": index}

    def _summary(self, answers: list[Json]) -> Json:
        """Returns the first choice's answer with the total usage.

        Like vLLM, it keeps timings only for a single choice.
        """
        usages = [answer["usage"] for answer in answers]
        # Each prompt counts once, however many choices it has.
        prompt = sum(usage["prompt_tokens"] for usage in usages[:: self._choices_per_prompt])
        completion = sum(usage["completion_tokens"] for usage in usages)
        total = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        if details := usages[0].get("completion_tokens_details"):
            reasoning = sum(usage["completion_tokens_details"]["reasoning_tokens"] for usage in usages)
            total["completion_tokens_details"] = {**details, "reasoning_tokens": reasoning}
        hidden = [*self._hidden_keys, "metrics"] if len(answers) > 1 else self._hidden_keys
        return {**_blanked(answers[0], hidden), "usage": {**usages[0], **total}}
