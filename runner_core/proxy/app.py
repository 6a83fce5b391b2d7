"""The proxy's routes."""

import asyncio
import json
import logging
import os
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from itertools import product

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from runner_core.proxy.exchange import Exchange, checked, needs_one_server
from runner_core.proxy.relay import Relay
from runner_core.proxy.upstream import Json, Pool, RequestError, Server, ServerError, Upstream

logger = logging.getLogger(__name__)

TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
WARM_UP_SECONDS = 120
STREAM = web.RequestKey("stream", web.StreamResponse)


async def _write(request: web.Request, data: bytes, content_type: str = "text/event-stream") -> None:
    """The response starts with its first data, so that an early error can still have its own status."""
    if STREAM not in request:
        request[STREAM] = web.StreamResponse(headers={"Content-Type": content_type, "Cache-Control": "no-cache"})
        await request[STREAM].prepare(request)
    await request[STREAM].write(data)


async def _send_event(request: web.Request, event: Json) -> None:
    await _write(request, f"data: {json.dumps(event)}\n\n".encode())


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        failure = RequestError(error.status, error.text or error.reason)
    except ServerError as error:
        failure = RequestError(503, str(error))
    except RequestError as error:
        failure = error
    except ConnectionResetError:  # the client left
        return request.get(STREAM) or web.Response(status=499)
    if STREAM not in request:
        return web.json_response(failure.body, status=failure.status)
    await _send_event(request, failure.body)
    return request[STREAM]


class Proxy:
    def __init__(self, prefill: Sequence[Server], decode: Sequence[Server]) -> None:
        self._prefill = Pool("prefill", prefill)
        self._decode = Pool("decode", decode)

    def app(self, max_body_bytes: int) -> web.Application:
        app = web.Application(client_max_size=max_body_bytes, middlewares=[_errors_as_json])
        app.add_routes([web.post(path, self._generate) for path in ("/v1/completions", "/v1/chat/completions")])
        app.add_routes([web.get("/v1/models", self._models), web.get("/health", self._health)])
        app.cleanup_ctx.append(self._connections)
        return app

    async def _connections(self, _: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # shorter than vLLM's, which would race us
        jar = aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, timeout=TIMEOUT, cookie_jar=jar) as self._session:
            for pair in product(self._prefill.servers, self._decode.servers):
                await self._warm_up(*pair)
            yield

    async def _warm_up(self, prefill: Server, decode: Server) -> None:
        """Two servers connect during their first transfer, and no user should wait for that."""
        key = os.environ.get("VLLM_API_KEY")
        upstream = Upstream(self._session, {"Authorization": f"Bearer {key}"} if key else {})
        relay = Relay(upstream, Pool("prefill", [prefill]), Pool("decode", [decode]), "/v1/completions")
        uncached = {"prompt": [0, 0], "max_tokens": 2, "cache_salt": uuid.uuid4().hex}
        try:
            await asyncio.wait_for(Exchange(relay, uncached).run(), WARM_UP_SECONDS)
        except (RequestError, TimeoutError) as error:
            logger.warning("Could not warm up %s with %s: %s", prefill.url, decode.url, str(error) or "no answer")

    def _upstream(self, request: web.Request) -> Upstream:
        passed_on = {name: request.headers[name] for name in ("Authorization",) if name in request.headers}
        return Upstream(self._session, passed_on)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = checked(json.loads(await request.read()))
        except (ValueError, RecursionError) as error:
            raise RequestError(400, f"the request is not valid JSON: {error}") from error
        if needs_one_server(body):
            return await self._pass_on(request, body)
        exchange = Exchange(Relay(self._upstream(request), self._prefill, self._decode, request.path), body)
        if not body.get("stream"):
            await exchange.run()
            return web.json_response(exchange.whole())
        await exchange.run(lambda event: _send_event(request, event))
        await _write(request, b"data: [DONE]\n\n")
        return request[STREAM]

    async def _pass_on(self, request: web.Request, body: Json) -> web.StreamResponse:
        """A prefill server can answer any request by itself."""
        with self._prefill.lease() as server:
            async with self._upstream(request).open(server.url + request.path, body) as response:
                async for data in response.content.iter_any():
                    with suppress(ConnectionResetError):  # the client's leaving cancels us, and is no server's fault
                        await _write(request, data, response.content_type)
        return request[STREAM]

    async def _any(self, pool: Pool, request: web.Request, path: str) -> bytes:
        for remaining in reversed(range(len(pool.servers))):
            try:
                with pool.lease() as server:
                    async with self._upstream(request).open(server.url + path) as response:
                        return await response.read()
            except ServerError:
                if not remaining:
                    raise
        raise RequestError(503, f"there is no {pool.role} server")

    async def _models(self, request: web.Request) -> web.Response:
        return web.Response(body=await self._any(self._decode, request, request.path), content_type="application/json")

    async def _health(self, request: web.Request) -> web.Response:
        for pool in (self._prefill, self._decode):
            await self._any(pool, request, request.path)
        return web.Response()


def run(prefill: Sequence[Server], decode: Sequence[Server], host: str, port: int, max_body_bytes: int) -> None:
    app = Proxy(prefill, decode).app(max_body_bytes)
    web.run_app(app, host=host, port=port, handler_cancellation=True, shutdown_timeout=5, access_log=None)
