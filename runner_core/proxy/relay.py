"""Taking one choice through a prefill and a decode server, as often as it takes."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from attrs import frozen

from runner_core.handback import HANDED_BACK, RESUME
from runner_core.proxy.attempts import PAUSE_SECONDS, Attempt, Attempts
from runner_core.proxy.errors import Json, RequestError, ServerError
from runner_core.proxy.transcript import Transcript
from runner_core.proxy.upstream import Pool, Upstream, end_to_end, frames, parsed, raise_if_error

MAX_STALLS = 32  # hand-backs in a row that bring no token
# One token, which is thrown away. Mooncake sends nothing for a request that stops by itself.
ONLY_PREFILL = {"max_tokens": 1, "min_tokens": 0, "ignore_eos": True, "stop": None, "stop_token_ids": None}
NOT_STREAMED = {"stream": False, "stream_options": None}
Headers = Mapping[str, str]
T = TypeVar("T")


def _was_handed_back(choice: Json) -> bool:
    if choice.get("finish_reason") == "abort":
        raise ServerError("it aborted the request")
    return choice.get("stop_reason") == HANDED_BACK


async def _until_finished(transcript: Transcript, work: Callable[[Attempt], Coroutine[Any, Any, T | None]]) -> T:
    """`work` returns None when the request is handed back."""
    attempts, stalls = Attempts(), 0
    while True:
        before = len(transcript.tokens)
        if (result := await attempts.run(work)) is not None:
            return result
        stalls = 0 if len(transcript.tokens) > before else stalls + 1
        if stalls > MAX_STALLS:
            raise RequestError(503, f"the decode servers are full, and handed the request back {stalls} times")
        await asyncio.sleep(PAUSE_SECONDS * stalls)


@frozen
class Relay:
    upstream: Upstream
    prefill: Pool
    decode: Pool
    path: str

    async def whole(self, body: Json) -> tuple[Json, Headers]:
        """The last server's own answer. It is given the earlier tokens, and so parses the whole text."""
        transcript = Transcript()

        async def work(attempt: Attempt) -> tuple[Json, Headers] | None:
            request = await self._prefill(attempt, body, transcript)
            with attempt.lease(self.decode) as server:
                async with self.upstream.open(server.url + self.path, request, patient=True) as response:
                    answer = parsed(await response.read())
                choice = answer["choices"][0]
                handed_back = _was_handed_back(choice)
            attempt.claim()
            transcript.restart()
            transcript.add({key: choice.get(key) for key in ("token_ids", "logprobs")})
            if handed_back:
                return None
            choice["logprobs"] = transcript.whole["logprobs"]  # the server has only placeholders for earlier tokens
            return answer, end_to_end(response.headers)

        return await _until_finished(transcript, work)

    async def stream(
        self,
        body: Json,
        send: Callable[[Json, Headers], Awaitable[None]],
        keep_alive: Callable[[bytes, Headers], Awaitable[None]],
    ) -> Json:
        """Sends what is new in each chunk. Returns the closing chunk with the usage, or {} if there is none."""
        transcript = Transcript()

        async def work(attempt: Attempt) -> Json | None:
            request = await self._prefill(attempt, body, transcript)
            started, last, usage = False, None, {}
            with attempt.lease(self.decode) as server:
                async with (
                    self.upstream.open(server.url + self.path, request) as response,
                    aclosing(frames(response)) as stream,
                ):
                    headers = end_to_end(response.headers)
                    async for frame in stream:
                        if frame.startswith(b":"):
                            await keep_alive(frame, headers)
                        if not frame.startswith(b"data: {"):
                            continue
                        chunk = parsed(frame.removeprefix(b"data: "))
                        raise_if_error(chunk, response)
                        if not chunk["choices"]:
                            usage = chunk
                            continue
                        if _was_handed_back(choice := chunk["choices"][0]):
                            return None  # its text is dropped: it may be the start of a stop string, flushed too soon
                        attempt.claim()
                        if not started:
                            transcript.restart()
                            started = True
                        if choice.get("finish_reason"):
                            last = chunk  # held back, so that the request can still be resumed if the usage is lost
                        else:
                            await send({**chunk, "choices": [transcript.add(choice)]}, headers)
                if last is None:
                    raise ServerError("its answer broke off")
            attempt.claim()
            attempt.repeatable = False
            await send({**last, "choices": [transcript.add(last["choices"][0])]}, headers)
            return usage

        return await _until_finished(transcript, work)

    async def _prefill(self, attempt: Attempt, body: Json, transcript: Transcript) -> Json:
        """Returns the request for a decode server, which says where to fetch the cache."""
        if transcript.tokens:
            body = {**body, "vllm_xargs": {**(body.get("vllm_xargs") or {}), RESUME: list(transcript.tokens)}}
        limit = {"max_completion_tokens": 1} if "max_completion_tokens" in body else {}
        with attempt.lease(self.prefill) as server:
            transfer = {"transfer_id": uuid.uuid4().hex} if server.bootstrap else {}
            only_prefill = {**ONLY_PREFILL, **limit, "kv_transfer_params": {"do_remote_decode": True, **transfer}}
            answer = await self.upstream.fetch(server.url + self.path, {**body, **NOT_STREAMED, **only_prefill})
            source = answer.get("kv_transfer_params")
            if server.bootstrap:
                engine_id = (await self.upstream.fetch(f"{server.bootstrap}/query"))["0"]["engine_id"]
                address = {"remote_engine_id": engine_id, "remote_bootstrap_addr": server.bootstrap}
                source = {"do_remote_prefill": True, **address, **transfer}
        attempt.expect_transfer_from(self.prefill, server)
        return {**body, "return_token_ids": True, "kv_transfer_params": source}
