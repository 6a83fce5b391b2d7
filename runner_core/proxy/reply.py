"""The response to one client."""

import asyncio
import json
from collections.abc import Mapping

from aiohttp import web

from runner_core.proxy.errors import Answer, Json, RequestError

DONE = b"data: [DONE]\n\n"


class ClientLeftError(Exception):
    """The client disconnected.

    It is not a `ConnectionError`, which would be blamed on the server that was answering.
    """


def as_response(answer: Answer) -> web.Response:
    return web.Response(status=answer.status, headers=answer.headers, body=answer.content)


class Reply:
    """Writes a stream of events, or an error, to one client.

    The HTTP status is sent only with the first frame, so an error before then can still have its own status.
    """

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.stream = web.StreamResponse()

    async def write(self, frame: bytes, headers: Mapping[str, str] | None = None) -> None:
        """Writes raw bytes to the stream. The first call starts the response, with its `headers`."""
        try:
            if not self.stream.prepared:
                self.stream.headers.extend(headers or {})
                await self.stream.prepare(self._request)
            # Cancelling a write that waits for a slow client would make aiohttp cancel all later ones.
            await asyncio.shield(self.stream.write(frame))
        except ConnectionError as error:
            raise ClientLeftError from error

    async def send(self, event: Json, headers: Mapping[str, str] | None = None) -> None:
        """Writes one server-sent event."""
        await self.write(f"data: {json.dumps(event)}\n\n".encode(), headers)

    async def fail(self, error: RequestError) -> web.StreamResponse:
        """Reports an error in the route's format, OpenAI's or Anthropic's. Once a stream has begun, it is an event."""
        anthropic = self._request.path.startswith("/v1/messages")
        body = _anthropic_error(error) if anthropic else error.body
        if not self.stream.prepared:
            return as_response(error.answer) if error.answer else web.json_response(body, status=error.status)
        data = b"data: %b\n\n" % (error.answer.content if error.answer else json.dumps(body).encode())
        await self.write(b"event: error\n" + data if anthropic else data + DONE)
        return self.stream


def _anthropic_error(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "api_error"
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
