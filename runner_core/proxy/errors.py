"""The two kinds of failure: one that ends a request, and one that is worth another attempt."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from attrs import frozen

from runner_core.handback import REQUEST_FAULT

Json = dict[str, Any]


@frozen
class Answer:
    """A server's complete HTTP response."""

    status: int
    headers: Mapping[str, str]
    content: bytes


class RequestError(Exception):
    """An error that ends the request and goes to the client. If a server gave it, `answer` is passed on unchanged."""

    def __init__(self, status: int, message: str, param: str | None = None, answer: Answer | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.answer = answer

    @property
    def body(self) -> Json:
        """The error in OpenAI's format."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}


class ServerError(Exception):
    """A server failed, and another attempt may succeed."""


def is_requests_fault(status: int, message: str) -> bool:
    """Whether the request itself caused the error, so that every other server would give it too."""
    return 400 <= status < 500 or status == HTTPStatus.NOT_IMPLEMENTED or REQUEST_FAULT in message
