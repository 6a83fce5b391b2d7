"""Taking one choice through a prefill and a decode server, as often as it takes."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from attrs import frozen

from runner_core.handback import HANDED_BACK, RESUME
from runner_core.proxy.transcript import Transcript
from runner_core.proxy.upstream import Json, Pool, RequestError, ServerError, Upstream

MAX_FAILURES = 4  # of servers, for one choice
MAX_STALLS = 32  # hand-backs in a row that bring no token
PAUSE_SECONDS = 0.1  # times the setbacks so far
# One token, which is thrown away. Mooncake sends nothing for a request that stops by itself.
ONLY_PREFILL = {"max_tokens": 1, "min_tokens": 0, "ignore_eos": True, "stop": None, "stop_token_ids": None}
STREAM_ALL = {
    "stream": True,
    "return_token_ids": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


@frozen
class Relay:
    upstream: Upstream
    prefill: Pool
    decode: Pool
    path: str

    async def _prefilled(self, body: Json) -> Any:
        """Returns what the decode server needs to fetch the cache."""
        limit = {"max_completion_tokens": 1} if "max_completion_tokens" in body else {}
        with self.prefill.lease() as server:
            transfer = {"transfer_id": uuid.uuid4().hex} if server.bootstrap else {}
            request = {**body, **ONLY_PREFILL, **limit, "kv_transfer_params": {"do_remote_decode": True, **transfer}}
            answer = await self.upstream.fetch(server.url + self.path, request)
            if not server.bootstrap:
                return answer.get("kv_transfer_params")
            engine_id = (await self.upstream.fetch(f"{server.bootstrap}/query"))["0"]["engine_id"]
            source = {"remote_engine_id": engine_id, "remote_bootstrap_addr": server.bootstrap}
            return {"do_remote_prefill": True, **source, **transfer}

    async def _attempt(self, body: Json, transcript: Transcript) -> AsyncGenerator[Json, None]:
        """Ends without a finish reason if the request is handed back."""
        if transcript.tokens:
            body = {**body, "vllm_xargs": {**body.get("vllm_xargs", {}), RESUME: list(transcript.tokens)}}
        transcript.restart()
        body = {**body, **STREAM_ALL, "kv_transfer_params": await self._prefilled(body)}
        with self.decode.lease() as server:
            async with aclosing(self.upstream.events(server.url + self.path, body)) as events:
                async for event in events:
                    for choice in event["choices"]:
                        if choice.get("stop_reason") == HANDED_BACK:
                            return  # its text is dropped: it may be the start of a stop string, flushed too soon
                        if choice.get("finish_reason") == "abort":
                            raise ServerError("it aborted the request")
                        yield {**event, "choices": [transcript.add(choice)]}
                    if not event["choices"]:
                        yield event
            if not transcript.whole.get("finish_reason"):
                raise ServerError("its answer broke off")

    async def chunks(self, body: Json, transcript: Transcript) -> AsyncGenerator[Json, None]:
        failures = stalls = 0
        while True:
            before = len(transcript.tokens)
            try:
                async with aclosing(self._attempt(body, transcript)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            except ServerError as error:
                failures += 1
                if failures > MAX_FAILURES:
                    raise RequestError(503, f"gave up after {failures} attempts; {error}") from error
            if transcript.whole.get("finish_reason"):
                return
            stalls = 0 if len(transcript.tokens) > before else stalls + 1
            if stalls > MAX_STALLS:
                raise RequestError(503, f"the decode servers are full, and handed the request back {stalls} times")
            await asyncio.sleep(PAUSE_SECONDS * stalls)
