"""Requests that one server answers alone, in its own bytes."""

import asyncio
from contextlib import aclosing, suppress
from urllib.parse import quote

import aiohttp
from aiohttp import web

from runner_core.proxy.attempts import Attempt, Attempts
from runner_core.proxy.errors import Json, RequestError, ServerError
from runner_core.proxy.probe import FRONT_END_SECONDS
from runner_core.proxy.reply import Reply, as_response
from runner_core.proxy.upstream import Pool, Server, Upstream, end_to_end, frames, whole


async def pass_through(
    request: web.Request, reply: Reply, upstream: Upstream, pool: Pool, body: Json | None
) -> web.StreamResponse:
    """Another server can take over until the client has had the first event."""
    path, patient = request.rel_url.raw_path_qs, not (body or {}).get("stream")

    async def ask(attempt: Attempt) -> web.StreamResponse:
        with attempt.lease(pool) as server:
            async with upstream.open(server.url + path, body, method=request.method, patient=patient) as response:
                if response.content_type != "text/event-stream":
                    return as_response(await whole(response))
                headers = end_to_end(response.headers)
                async with aclosing(frames(response)) as stream:
                    async for frame in stream:
                        if not frame.startswith(b":"):  # a keep-alive comment is no progress
                            attempt.claim()
                            attempt.repeatable = False
                        await reply.write(frame, headers)
                if attempt.repeatable:
                    raise ServerError("its answer broke off")
                return reply.stream

    return await Attempts().run(ask)


async def holder_of(response_id: str, upstream: Upstream, pool: Pool) -> Pool:
    """The server that has stored a response. If none has, any server can say so."""

    async def holds(server: Server) -> bool:
        with suppress(RequestError, ServerError, aiohttp.ClientError, TimeoutError):
            url = f"{server.url}/v1/responses/{quote(response_id, safe='', errors='replace')}"
            async with asyncio.timeout(FRONT_END_SECONDS), upstream.open(url):
                return True
        return False

    holder = await pool.find(holds) if len(pool.servers) > 1 else None
    return Pool(pool.role, [holder]) if holder else pool
