"""Requests that a single server answers. The proxy forwards its bytes unchanged."""

import asyncio
from contextlib import aclosing, suppress
from urllib.parse import quote

import aiohttp
from aiohttp import web

from runner_core.proxy.attempts import Attempt, Attempts
from runner_core.proxy.errors import Json, RequestError, ServerError
from runner_core.proxy.probe import FRONT_END_SECONDS
from runner_core.proxy.reply import Reply, as_response
from runner_core.proxy.upstream import Pool, Server, Upstream, end_to_end_headers, read_answer, sse_frames


async def pass_through(
    request: web.Request, reply: Reply, upstream: Upstream, pool: Pool, body: Json | None
) -> web.StreamResponse:
    """Forwards a request to one server of the pool. It is retried elsewhere until the client has the first event."""
    path = request.rel_url.raw_path_qs
    streamed = (body or {}).get("stream")

    async def ask(attempt: Attempt) -> web.StreamResponse:
        with attempt.lease(pool) as server:
            url = server.url + path
            async with upstream.open(url, body, method=request.method, no_read_timeout=not streamed) as response:
                if response.content_type != "text/event-stream":
                    return as_response(await read_answer(response))
                headers = end_to_end_headers(response.headers)
                async with aclosing(sse_frames(response)) as stream:
                    async for frame in stream:
                        if not frame.startswith(b":"):  # a keep-alive comment does not count as progress
                            attempt.claim()
                            attempt.repeatable = False
                        await reply.write(frame, headers)
                if attempt.repeatable:  # the stream ended before its first event
                    raise ServerError("its answer broke off")
                return reply.stream

    return await Attempts().run(ask)


async def pool_storing(response_id: str, upstream: Upstream, pool: Pool) -> Pool:
    """Returns a pool of just the server that stored this response.

    If no server has it, the whole pool is returned, since any server can report that it is missing.
    """

    async def holds(server: Server) -> bool:
        with suppress(RequestError, ServerError, aiohttp.ClientError, TimeoutError):
            url = f"{server.url}/v1/responses/{quote(response_id, safe='', errors='replace')}"
            async with asyncio.timeout(FRONT_END_SECONDS), upstream.open(url):
                return True
        return False

    holder = await pool.find(holds) if len(pool.servers) > 1 else None
    return Pool(pool.role, [holder]) if holder else pool
