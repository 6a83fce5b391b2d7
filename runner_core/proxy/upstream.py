"""The servers behind the proxy, and requests to them."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
from attrs import define

REST_SECONDS = 5.0  # for which a server that failed is passed over, if there is another
Json = dict[str, Any]


class RequestError(Exception):
    """The answer that the client gets."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.status}}


class ServerError(Exception):
    """A server failed, and another attempt may succeed."""


def _failure(status: int, body: Any) -> Exception:
    error = body.get("error", body) if isinstance(body, dict) else body
    message = str(error.get("message", error) if isinstance(error, dict) else error)
    return RequestError(status, message) if status < 500 and status != 429 else ServerError(message)


@define(eq=False)
class Server:
    url: str
    bootstrap: str | None = None  # a Mooncake prefill server's registry
    active: int = 0
    served: int = 0
    failed_at: float = -REST_SECONDS


class Pool:
    def __init__(self, role: str, servers: Sequence[Server]) -> None:
        self.role = role
        self.servers = servers

    @contextmanager
    def lease(self) -> Iterator[Server]:
        """The least busy server that has not just failed; failing that, the one that failed longest ago."""
        rested = time.monotonic() - REST_SECONDS
        server = min(self.servers, key=lambda server: (max(server.failed_at, rested), server.active, server.served))
        server.active += 1
        server.served += 1
        try:
            yield server
        except (aiohttp.ClientError, TimeoutError, ServerError) as error:
            server.failed_at = time.monotonic()
            raise ServerError(f"a {self.role} server failed: {error or type(error).__name__}") from error
        finally:
            server.active -= 1


class Upstream:
    """One client's requests, with the headers that are passed on."""

    def __init__(self, session: aiohttp.ClientSession, headers: Mapping[str, str]) -> None:
        self._session = session
        self._headers = headers

    @asynccontextmanager
    async def open(self, url: str, body: Json | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, on which vLLM aborts the request."""
        method = "GET" if body is None else "POST"
        async with self._session.request(
            method, url, json=body, headers=self._headers, allow_redirects=False
        ) as response:
            if response.status != 200:
                text = await response.text()
                raise _failure(
                    response.status, json.loads(text) if response.content_type == "application/json" else text
                )
            yield response

    async def fetch(self, url: str, body: Json | None = None) -> Json:
        async with self.open(url, body) as response:
            answer: Json = await response.json()
            return answer

    async def events(self, url: str, body: Json) -> AsyncGenerator[Json, None]:
        async with self.open(url, body) as response:
            pending = b""
            async for data in response.content.iter_any():  # a line that repeats a long prompt outgrows `readline`
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise _failure(event["error"].get("code") or 500, event)
                        yield event
