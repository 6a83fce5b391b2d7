"""Takes one choice through a prefill server and a decode server, and again after each hand-back or failure."""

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
from runner_core.proxy.upstream import Pool, Upstream, end_to_end_headers, parse_json, raise_if_error, sse_frames

MAX_STALLS = 32  # the most hand-backs in a row without a new token
# A prefill request generates one token, which is discarded. It must end by length, because Mooncake transfers nothing
# for a request that ends on a stop.
ONLY_PREFILL = {"max_tokens": 1, "min_tokens": 0, "ignore_eos": True, "stop": None, "stop_token_ids": None}
NOT_STREAMED = {"stream": False, "stream_options": None}
Headers = Mapping[str, str]
T = TypeVar("T")


def _was_handed_back(choice: Json) -> bool:
    """Whether the decode server gave the request back. An aborted request counts as a server failure."""
    if choice.get("finish_reason") == "abort":
        raise ServerError("it aborted the request")
    return choice.get("stop_reason") == HANDED_BACK


async def _until_finished(transcript: Transcript, work: Callable[[Attempt], Coroutine[Any, Any, T | None]]) -> T:
    """Repeats `work` until it returns a result. `work` returns None when the request was handed back."""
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
    """The servers, the route and the client's headers with which one request's choices are sent."""

    upstream: Upstream
    prefill: Pool
    decode: Pool
    path: str

    async def complete(self, body: Json) -> tuple[Json, Headers]:
        """Returns the last decode server's answer to a request that is not streamed.

        That server is given the earlier tokens, so it parses the whole text and its answer is complete.
        """
        transcript = Transcript()

        async def work(attempt: Attempt) -> tuple[Json, Headers] | None:
            request = await self._prefill(attempt, body, transcript)
            with attempt.lease(self.decode) as server:
                async with self.upstream.open(server.url + self.path, request, no_read_timeout=True) as response:
                    answer = parse_json(await response.read())
                choice = answer["choices"][0]
                handed_back = _was_handed_back(choice)
            attempt.claim()
            transcript.restart()
            transcript.add({key: choice.get(key) for key in ("token_ids", "logprobs")})
            if handed_back:
                return None
            choice["logprobs"] = transcript.merged["logprobs"]  # the server has only placeholders for earlier tokens
            return answer, end_to_end_headers(response.headers)

        return await _until_finished(transcript, work)

    async def stream(
        self,
        body: Json,
        send: Callable[[Json, Headers], Awaitable[None]],
        keep_alive: Callable[[bytes, Headers], Awaitable[None]],
    ) -> Json:
        """Streams one choice, and calls `send` with the new part of each chunk.

        Returns the closing chunk that has the usage, or {} if there is none.
        """
        transcript = Transcript()

        async def work(attempt: Attempt) -> Json | None:
            request = await self._prefill(attempt, body, transcript)
            started = False
            final_chunk, usage_chunk = None, {}
            with attempt.lease(self.decode) as server:
                async with (
                    self.upstream.open(server.url + self.path, request) as response,
                    aclosing(sse_frames(response)) as stream,
                ):
                    headers = end_to_end_headers(response.headers)
                    async for frame in stream:
                        if frame.startswith(b":"):
                            await keep_alive(frame, headers)
                        if not frame.startswith(b"data: {"):
                            continue
                        chunk = parse_json(frame.removeprefix(b"data: "))
                        raise_if_error(chunk, response)
                        if not chunk["choices"]:
                            usage_chunk = chunk
                            continue
                        if _was_handed_back(choice := chunk["choices"][0]):
                            # Drop this chunk's text. The server flushed it early, and it may be the start of a stop
                            # string.
                            return None
                        attempt.claim()
                        if not started:
                            transcript.restart()
                            started = True
                        if choice.get("finish_reason"):
                            # Hold the last chunk back, so that the request can be resumed if its usage is lost.
                            final_chunk = chunk
                        else:
                            await send({**chunk, "choices": [transcript.add(choice)]}, headers)
                if final_chunk is None:
                    raise ServerError("its answer broke off")
            attempt.claim()
            attempt.repeatable = False
            await send({**final_chunk, "choices": [transcript.add(final_chunk["choices"][0])]}, headers)
            return usage_chunk

        return await _until_finished(transcript, work)

    async def _prefill(self, attempt: Attempt, body: Json, transcript: Transcript) -> Json:
        """Prefills the prompt and any tokens generated so far. Returns the body to send to a decode server.

        That body's `kv_transfer_params` say where to fetch the KV cache.
        """
        if transcript.tokens:
            body = {**body, "vllm_xargs": {**(body.get("vllm_xargs") or {}), RESUME: list(transcript.tokens)}}
        limit = {"max_completion_tokens": 1} if "max_completion_tokens" in body else {}
        with attempt.lease(self.prefill) as server:
            transfer = {"transfer_id": uuid.uuid4().hex} if server.bootstrap else {}
            only_prefill = {**ONLY_PREFILL, **limit, "kv_transfer_params": {"do_remote_decode": True, **transfer}}
            answer = await self.upstream.fetch(server.url + self.path, {**body, **NOT_STREAMED, **only_prefill})
            source = answer.get("kv_transfer_params")
            if server.bootstrap:  # Mooncake returns no transfer parameters, so build them here
                engine_id = (await self.upstream.fetch(f"{server.bootstrap}/query"))["0"]["engine_id"]
                address = {"remote_engine_id": engine_id, "remote_bootstrap_addr": server.bootstrap}
                source = {"do_remote_prefill": True, **address, **transfer}
        attempt.expect_transfer_from(self.prefill, server)
        return {**body, "return_token_ids": True, "kv_transfer_params": source}
