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

from runner_core.proxy import probe
from runner_core.proxy.body import needs_one_server, sanitized
from runner_core.proxy.errors import Json, RequestError
from runner_core.proxy.exchange import Exchange
from runner_core.proxy.passthrough import pass_through, pool_storing
from runner_core.proxy.relay import Relay
from runner_core.proxy.reply import ClientLeftError, Reply
from runner_core.proxy.upstream import Pool, Server, Upstream

logger = logging.getLogger(__name__)

WARM_UP_SECONDS = 120
REPLY = web.RequestKey("reply", Reply)
RELAYED = ("/v1/completions", "/v1/chat/completions")
# A prefill server answers these alone. The routes that generate text return no token ids, so the proxy could not resume
# them after a hand-back.
PASSED_THROUGH = (
    *("/v1/responses", "/v1/messages", "/v1/chat/completions/batch"),
    *("/v1/messages/count_tokens", "/tokenize", "/detokenize"),
)


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Sends errors to the client in the API's format. Status 499 means that the client has disconnected."""
    reply = request[REPLY] = Reply(request)
    with suppress(ClientLeftError, ConnectionResetError):
        try:
            return await handler(request)
        except web.HTTPException as error:
            return await reply.fail(RequestError(error.status, error.text or error.reason))
        except RequestError as error:
            return await reply.fail(error)
    return reply.stream if reply.stream.prepared else web.Response(status=499)


async def _read_body(request: web.Request) -> Json:
    try:
        return sanitized(json.loads(await request.read()))
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"the request is not valid JSON: {error}") from error


class Proxy:
    """The HTTP handlers, over one pool of prefill servers and one of decode servers."""

    def __init__(self, prefill: Sequence[Server], decode: Sequence[Server]) -> None:
        self._prefill = Pool("prefill", prefill)
        self._decode = Pool("decode", decode)

    def app(self, max_body_bytes: int) -> web.Application:
        app = web.Application(client_max_size=max_body_bytes, middlewares=[_report_errors])
        app.add_routes([web.post(path, self._generate) for path in RELAYED])
        app.add_routes([web.post(path, self._pass_through) for path in PASSED_THROUGH])
        app.add_routes([web.get("/v1/responses/{id}", self._stored_response, allow_head=False)])
        app.add_routes([web.post("/v1/responses/{id}/cancel", self._stored_response)])
        app.add_routes(
            [web.get(path, self._ask_decode_server) for path in ("/v1/models", "/version", "/tokenizer_info")]
        )
        app.add_routes([web.get(path, self._health) for path in ("/health", "/ping", "/health_generate")])
        for resource in app.router.resources():
            if isinstance(resource, web.Resource):
                resource.add_route("OPTIONS", self._ask_decode_server)  # CORS preflights
        app.cleanup_ctx.append(self._connections)
        return app

    async def _connections(self, _: web.Application) -> AsyncIterator[None]:
        """Keeps the HTTP session and the health probes running for the life of the app."""
        # Idle connections must close before vLLM's keep-alive ends, or we might reuse one that it is closing.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as self._session:
            servers = *self._prefill.servers, *self._decode.servers
            probes = [asyncio.create_task(probe.Probe(self._session, server).run()) for server in servers]
            try:
                for pair in product(self._prefill.servers, self._decode.servers):
                    await self._warm_up(*pair)
                yield
            finally:
                for task in probes:
                    task.cancel()

    async def _warm_up(self, prefill: Server, decode: Server) -> None:
        """Sends one request through a pair of servers, so that no user waits for their first handshake."""
        key = os.environ.get("VLLM_API_KEY")
        upstream = Upstream(self._session, {"Authorization": f"Bearer {key}"} if key else {})
        relay = Relay(upstream, Pool("prefill", [prefill]), Pool("decode", [decode]), "/v1/completions")
        uncached = {"prompt": [0, 0], "max_tokens": 2, "cache_salt": uuid.uuid4().hex}
        try:
            await asyncio.wait_for(relay.complete(uncached), WARM_UP_SECONDS)
        except (RequestError, TimeoutError) as error:
            logger.warning("Could not warm up %s with %s: %s", prefill.url, decode.url, str(error) or "no answer")

    def _upstream(self, request: web.Request) -> Upstream:
        return Upstream(self._session, request.headers)

    async def _ask_one(self, request: web.Request, pool: Pool, body: Json | None = None) -> web.StreamResponse:
        return await pass_through(request, request[REPLY], self._upstream(request), pool, body)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        """Answers a completion or a chat completion."""
        body = await _read_body(request)
        if needs_one_server(body):
            return await self._ask_one(request, self._prefill, body)
        exchange = Exchange(Relay(self._upstream(request), self._prefill, self._decode, request.path), body)
        if body.get("stream"):
            await exchange.stream(request[REPLY])
            return request[REPLY].stream
        answer, headers = await exchange.complete()
        return web.Response(body=json.dumps(answer).encode(), headers=headers)

    async def _pass_through(self, request: web.Request) -> web.StreamResponse:
        """Forwards a request to one prefill server.

        A follow-up goes to the server that stored the previous response.
        """
        body, pool = await _read_body(request), self._prefill
        if isinstance(previous := body.get("previous_response_id"), str):
            pool = await pool_storing(previous, self._upstream(request), pool)
        return await self._ask_one(request, pool, body)

    async def _stored_response(self, request: web.Request) -> web.StreamResponse:
        holder = await pool_storing(request.match_info["id"], self._upstream(request), self._prefill)
        return await self._ask_one(request, holder)

    async def _ask_decode_server(self, request: web.Request) -> web.StreamResponse:
        return await self._ask_one(request, self._decode)

    async def _health(self, request: web.Request) -> web.Response:
        """Succeeds if at least one prefill server and one decode server are healthy."""
        pools = self._prefill, self._decode
        engine = request.path == "/health_generate"
        healthy = await asyncio.gather(*(probe.any_is_healthy(self._session, pool, engine=engine) for pool in pools))
        if unhealthy := [pool.role for pool, found in zip(pools, healthy, strict=True) if not found]:
            raise RequestError(503, f"no {' or '.join(unhealthy)} server is healthy")
        return web.Response()


def run(prefill: Sequence[Server], decode: Sequence[Server], host: str, port: int, max_body_bytes: int) -> None:
    """Serves the proxy until the process is stopped."""
    app = Proxy(prefill, decode).app(max_body_bytes)
    web.run_app(app, host=host, port=port, handler_cancellation=True, shutdown_timeout=5, access_log=None)
