"""Servers that speak as vLLM does, can be made to fail, and run in the test's own event loop behind a real proxy."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from string import ascii_lowercase

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from attrs import frozen

from runner_core.handback import HANDED_BACK, RESUME
from runner_core.proxy.app import Proxy
from runner_core.proxy.upstream import Server

DETAILS = {"prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens_details": {"reasoning_tokens": 3}}


def error_body(status, message, param=None):
    return {"error": {"message": message, "type": "SomeError", "param": param, "code": status}}


class MockServer:
    """Its completion is the alphabet, a letter for each token. Token `i` has the logprob `-1 - i`."""

    def __init__(self):
        self.front_end, self.engine = asyncio.Event(), asyncio.Event()  # each runs while it is set
        self.thaw()
        self.requests = []  # the path, headers and body of each, but for probes
        self.probes = []
        self.cancelled = 0
        self.error = None  # the body with which every request fails
        self.before_token = None  # an async function of the token's index
        self.hand_back_after = None  # so many new tokens
        self.asleep = False
        self.stored = set()  # ids of responses

    def thaw(self):
        self.front_end.set()
        self.engine.set()

    def freeze(self, part="all"):
        self.engine.clear()
        if part == "all":
            self.front_end.clear()

    async def handle(self, request):
        if request.path.startswith("/health"):
            return await self._health(request)
        if request.path == "/query":  # Mooncake's registry
            return web.json_response({"0": {"engine_id": "an engine"}})
        body = await request.json() if request.can_read_body else None
        self.requests.append((request.raw_path, request.headers, body))
        try:
            await self.front_end.wait()
            return await self._answer(request, body or {})
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def _health(self, request):
        self.probes.append(request.path)
        await self.front_end.wait()
        if request.path == "/health_generate":
            if self.asleep:
                return web.json_response({"reason": "sleeping"}, status=503)
            try:
                await asyncio.wait_for(self.engine.wait(), float(request.query["timeout_s"]))
            except TimeoutError:
                await self.front_end.wait()
                return web.json_response({"reason": "probe_timeout"}, status=503)
        return web.Response()

    async def _answer(self, request, body):
        if self.error and not body.get("stream"):
            return web.json_response(self.error, status=self.error["error"]["code"])
        wanted = body.get("previous_response_id") or "".join(request.path.split("/")[3:4])
        if request.path.startswith("/v1/responses") and wanted and wanted not in self.stored:
            return web.json_response(error_body(404, "no such response"), status=404)
        if body.get("stream"):
            return await self._stream(request, body)
        choices = [choice async for choice in self._choices(body)]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
        answer = {
            "id": "cmpl-mock",
            "choices": [self._choice(tokens, logprobs, choices[-1]["finish_reason"], choices[-1]["stop_reason"])],
            "usage": {"prompt_tokens": 5, "completion_tokens": len(tokens), **DETAILS},
            "kv_transfer_params": {"remote_port": request.url.port},
        }
        return web.json_response(answer, headers={"X-Answered-By": str(request.url.port)})

    async def _stream(self, request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b": keep-alive\n\n" if body.get("keep_alive") else b"")
        async for choice in self._choices(body):
            event = self.error or {"id": f"cmpl-{len(self.requests)}", "choices": [choice]}
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
            if "error" in event:
                break
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _choices(self, body):
        """As with our scheduler, resumed tokens come again with the first new one, and have no logprobs."""
        resumed = (body.get("vllm_xargs") or {}).get(RESUME, [])
        end = len(resumed) + 1 if body.get("max_tokens") == 1 else body.get("max_tokens", 8)
        for count, token in enumerate(range(len(resumed), end)):
            if count == self.hand_back_after:
                yield self._choice([], [], "stop", HANDED_BACK)
                return
            if self.before_token:
                await self.before_token(token)
            await self.engine.wait()
            replayed = [] if count else resumed
            logprobs = [0] * len(replayed) + [-1 - token]
            yield self._choice([*replayed, token], logprobs, "length" if token == end - 1 else None, None)

    @staticmethod
    def _choice(tokens, logprobs, finish_reason, stop_reason):
        text = "".join(ascii_lowercase[token] for token in tokens)
        ending = {"finish_reason": finish_reason, "stop_reason": stop_reason}
        return {"text": text, "token_ids": tokens, "logprobs": {"token_logprobs": logprobs}, **ending}


@frozen
class MockCluster:
    client: TestClient
    prefill: list
    decode: list
    records: dict  # the proxy's record of each mock server
    listeners: dict

    async def events(self, path="/v1/completions", **body):
        """The status, and the body or each event of it."""
        response = await self.client.post(path, json={"prompt": "hi", **body})
        if response.content_type != "text/event-stream":
            return response.status, [await response.json()]
        lines = (await response.text()).splitlines()
        return response.status, [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    async def text(self, path="/v1/completions", **body):
        status, events = await self.events(path, **body)
        assert status == 200, events
        return "".join(event["choices"][0]["text"] for event in events)


@asynccontextmanager
async def mock_cluster(prefills=2, decoders=2):
    """The first request goes to the first server of each kind."""
    async with asyncio.timeout(60), AsyncExitStack() as stack:
        mocks, records, listeners = [MockServer() for _ in range(prefills + decoders)], {}, {}
        for mock in mocks:
            app = web.Application()
            app.router.add_route("*", "/{path:.*}", mock.handle)
            listeners[mock] = await stack.enter_async_context(TestServer(app))
            records[mock] = Server(f"http://127.0.0.1:{listeners[mock].port}")
        servers = list(records.values())
        proxy = Proxy(servers[:prefills], servers[prefills:]).app(1 << 20)
        client = await stack.enter_async_context(TestClient(TestServer(proxy)))
        for mock in mocks:
            mock.requests.clear()  # those of the warm-up
        yield MockCluster(client, mocks[:prefills], mocks[prefills:], records, listeners)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
