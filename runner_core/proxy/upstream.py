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

COOLDOWN_SECONDS = 5.0  # a server that failed is avoided for this long, if there is another
CONNECT_SECONDS = 10.0
READ_SECONDS = 600.0  # the longest wait for a stream's next bytes, or for a prefill
# These headers describe one connection or one encoding of a body. The proxy has its own of both, so it does not forward
# them.
HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade"),
    *("transfer-encoding", "content-length", "content-encoding", "accept-encoding", "expect", "host", "date", "server"),
}


@frozen
class Silence:
    """The state of a server that has stopped answering probes."""

    reason: str
    deadline: float  # the `time.monotonic` at which requests stop waiting for the server

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline


@define(eq=False)
class Server:
    """One vLLM server, and what the proxy knows of its load and health. Times are from `time.monotonic`."""

    url: str
    bootstrap: str | None = None  # the URL of a Mooncake prefill server's bootstrap server
    active: int = 0  # requests in progress
    served: int = 0  # requests ever sent to it
    failed_at: float = -math.inf
    awaited_at: float = -math.inf  # when a request was last seen waiting for it
    silence: Silence | None = None


class Pool:
    """The servers of one role, "prefill" or "decode", and the load balancing between them."""

    def __init__(self, role: str, servers: Sequence[Server]) -> None:
        self.role = role
        self.servers = servers

    def has_healthy_server(self) -> bool:
        """Whether some server is neither silent nor cooling down after a failure."""
        cooldown_start = time.monotonic() - COOLDOWN_SECONDS
        return any(not server.silence and server.failed_at < cooldown_start for server in self.servers)

    async def find(self, passes: Callable[[Server], Coroutine[Any, Any, bool]]) -> Server | None:
        """Returns the first server to pass a test.

        All are tested at once, so a silent one does not delay the others.
        """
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
        """Starts the server's cooldown, and returns the error to raise."""
        server.failed_at = time.monotonic()
        return ServerError(f"a {self.role} server failed: {reason}")

    @contextmanager
    def lease(self) -> Iterator[Server]:
        """Picks a server for the block, and counts the block's network errors as that server's failures.

        The least busy server is preferred. One that has just failed comes after the others, and a silent one comes
        last.
        """
        cooldown_start = time.monotonic() - COOLDOWN_SECONDS

        def preference(server: Server) -> tuple[float, ...]:
            return bool(server.silence), max(server.failed_at, cooldown_start), server.active, server.served

        server = min(self.servers, key=preference)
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


def end_to_end_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Returns the headers that a proxy forwards, in either direction."""
    dropped = HOP_BY_HOP | {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise ServerError(f"its answer is not JSON: {error}") from error


def _failure(answer: Answer) -> Exception:
    """Returns the exception for an error response: `ServerError` if a retry may help, and otherwise `RequestError`."""
    message = answer.content.decode(errors="replace")
    if is_requests_fault(answer.status, message):
        return RequestError(answer.status, message, answer=answer)
    return ServerError(f"status {answer.status} {message}".strip())


def raise_if_error(event: Json, response: aiohttp.ClientResponse) -> None:
    """Raises if a streamed event is an error. A stream's status is always 200, so errors arrive as events."""
    if "error" in event:
        headers = end_to_end_headers(response.headers)
        headers["Content-Type"] = "application/json"
        raise _failure(Answer(event["error"].get("code") or 500, headers, json.dumps(event).encode()))


async def read_answer(response: aiohttp.ClientResponse) -> Answer:
    return Answer(response.status, end_to_end_headers(response.headers), await response.read())


async def sse_frames(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Yields each server-sent event, with the blank line that ends it."""
    pending = b""
    # `readuntil` has a size limit, which an event that repeats a long prompt would exceed.
    async for data in response.content.iter_any():
        *complete, pending = (pending + data).split(b"\n\n")
        for frame in complete:
            yield frame + b"\n\n"


class Upstream:
    """Sends requests to servers on behalf of one client, with that client's headers."""

    def __init__(self, session: aiohttp.ClientSession, headers: Mapping[str, str]) -> None:
        self._session = session
        self._headers = end_to_end_headers(headers)
        self._headers.popall("Content-Type", None)  # the body is encoded anew

    @asynccontextmanager
    async def open(
        self, url: str, body: Json | None = None, *, method: str | None = None, no_read_timeout: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request and yields the response. Raises for an error status.

        Leaving the block early closes the connection, which makes vLLM abort the request. `no_read_timeout` is for an
        answer that is not streamed, whose first byte comes only after its last token.
        """
        read_timeout = None if no_read_timeout else READ_SECONDS
        async with self._session.request(
            method or ("GET" if body is None else "POST"),
            URL(url, encoded=True),  # forward the client's path without normalising it
            json=body,
            headers=self._headers,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=read_timeout),
        ) as response:
            if response.status >= 300:
                raise _failure(await read_answer(response))
            yield response

    async def fetch(self, url: str, body: Json | None = None) -> Json:
        """Sends a request, and returns its JSON answer."""
        async with self.open(url, body) as response:
            answer: Json = parse_json(await response.read())
            return answer
