"""The servers behind the proxy, and requests to them."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
from attrs import define, frozen
from multidict import CIMultiDict
from yarl import URL

from runner_core.proxy.errors import Answer, Json, RequestError, ServerError, is_requests_fault

REST_SECONDS = 5.0  # for which a server that failed is passed over, if there is another
CONNECT_SECONDS = 10.0
READ_SECONDS = 600.0  # for the next bytes of a stream, or for a prefill
# These describe one connection, or one encoding of a body. The proxy makes its own of both.
NOT_PASSED_ON = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade"),
    *("transfer-encoding", "content-length", "content-encoding", "accept-encoding", "expect", "host", "date", "server"),
}


@frozen
class Silence:
    """A server has stopped answering probes."""

    reason: str
    deadline: float  # on `time.monotonic`'s clock; requests stop waiting for the server then

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline


@define(eq=False)
class Server:
    url: str
    bootstrap: str | None = None  # a Mooncake prefill server's registry
    active: int = 0
    served: int = 0
    failed_at: float = -math.inf
    awaited_at: float = -math.inf  # when a request was last seen waiting for it
    silence: Silence | None = None


class Pool:
    def __init__(self, role: str, servers: Sequence[Server]) -> None:
        self.role = role
        self.servers = servers

    def has_healthy_server(self) -> bool:
        rested = time.monotonic() - REST_SECONDS
        return any(not server.silence and server.failed_at < rested for server in self.servers)

    async def find(self, passes: Callable[[Server], Coroutine[Any, Any, bool]]) -> Server | None:
        """The first server to pass a test. All are asked at once, so that a silent one delays nothing."""
        pending = {asyncio.create_task(passes(server)): server for server in self.servers}
        try:
            while pending:
                done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    server = pending.pop(task)
                    if task.result():
                        return server
            return None
        finally:
            for task in pending:
                task.cancel()

    def blame(self, server: Server, reason: str) -> ServerError:
        server.failed_at = time.monotonic()
        return ServerError(f"a {self.role} server failed: {reason}")

    @contextmanager
    def lease(self) -> Iterator[Server]:
        """The least busy server. One that has just failed comes later, and a silent one last."""
        rested = time.monotonic() - REST_SECONDS

        def rank(server: Server) -> tuple[float, ...]:
            return bool(server.silence), max(server.failed_at, rested), server.active, server.served

        server = min(self.servers, key=rank)
        server.active += 1
        server.served += 1
        try:
            if server.silence and server.silence.is_overdue:
                raise ServerError(server.silence.reason)
            yield server
        except TimeoutError as error:  # often has no message
            raise self.blame(server, "it did not answer in time") from error
        except (aiohttp.ClientError, ServerError) as error:
            raise self.blame(server, str(error) or type(error).__name__) from error
        finally:
            server.active -= 1


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """The headers that a proxy passes on, in either direction."""
    own = NOT_PASSED_ON | {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in own)


def parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise ServerError(f"its answer is not JSON: {error}") from error


def _failure(answer: Answer) -> Exception:
    message = answer.content.decode(errors="replace")
    if is_requests_fault(answer.status, message):
        return RequestError(answer.status, message, answer=answer)
    return ServerError(f"status {answer.status} {message}".strip())


def raise_if_error(event: Json, response: aiohttp.ClientResponse) -> None:
    """A stream has status 200 whatever happens, and reports an error as an event."""
    if "error" in event:
        headers = end_to_end(response.headers)
        headers["Content-Type"] = "application/json"
        raise _failure(Answer(event["error"].get("code") or 500, headers, json.dumps(event).encode()))


async def whole(response: aiohttp.ClientResponse) -> Answer:
    return Answer(response.status, end_to_end(response.headers), await response.read())


async def frames(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Each server-sent event, with the blank line that ends it."""
    pending = b""
    async for data in response.content.iter_any():  # an event that repeats a long prompt outgrows `readuntil`
        *complete, pending = (pending + data).split(b"\n\n")
        for frame in complete:
            yield frame + b"\n\n"


class Upstream:
    """One client's requests, with the headers that are passed on."""

    def __init__(self, session: aiohttp.ClientSession, headers: Mapping[str, str]) -> None:
        self._session = session
        self._headers = end_to_end(headers)
        self._headers.popall("Content-Type", None)  # the body is encoded anew

    @asynccontextmanager
    async def open(
        self, url: str, body: Json | None = None, *, method: str | None = None, patient: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, on which vLLM aborts the request.

        `patient` is for an answer that is not streamed, whose first byte comes only after its last token.
        """
        async with self._session.request(
            method or ("GET" if body is None else "POST"),
            URL(url, encoded=True),  # a client's part of the path arrives as it was written
            json=body,
            headers=self._headers,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=None if patient else READ_SECONDS),
        ) as response:
            if response.status >= 300:
                raise _failure(await whole(response))
            yield response

    async def fetch(self, url: str, body: Json | None = None) -> Json:
        async with self.open(url, body) as response:
            answer: Json = parsed(await response.read())
            return answer
