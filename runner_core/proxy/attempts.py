"""Trying a piece of work until a server does it.

From outside, a frozen server looks like one in a long step. So work that waits for a silent server is not taken
from it. A second attempt starts on another server, and the first to deliver wins.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from runner_core.proxy.errors import RequestError, ServerError
from runner_core.proxy.probe import ENGINE_PATIENCE_SECONDS
from runner_core.proxy.upstream import Pool, Server

MAX_FAILURES = 4  # of servers, for one choice
MAX_AT_ONCE = 3
PAUSE_SECONDS = 0.1  # times the setbacks so far
CHECK_SECONDS = 0.5  # how often waiting attempts are looked at
QUIET_SECONDS = 1.0  # an attempt that has delivered within this time is not waiting
T = TypeVar("T")


class Attempt:
    """What one attempt is waiting for."""

    def __init__(self, cancel_rivals: Callable[["Attempt"], None]) -> None:
        self._cancel_rivals = cancel_rivals
        self._delivered_at = time.monotonic()
        self._leased: tuple[Pool, Server] | None = None
        self._source: tuple[Pool, Server] | None = None
        self.repeatable = True  # false once the client has something that another attempt could not continue

    @contextmanager
    def lease(self, pool: Pool) -> Iterator[Server]:
        with pool.lease() as server:
            self._leased = pool, server
            yield server

    def expect_transfer_from(self, pool: Pool, server: Server) -> None:
        """A decode server waits for a frozen prefill server's cache, and looks healthy meanwhile."""
        self._source = pool, server

    def claim(self) -> None:
        """Call before passing anything on to the client, so that only one attempt does."""
        self._delivered_at, self._source = time.monotonic(), None
        self._cancel_rivals(self)

    def awaited(self) -> list[tuple[Pool, Server]]:
        quiet = time.monotonic() - self._delivered_at > QUIET_SECONDS
        return [place for place in (self._leased, self._source) if place and quiet]

    def could_do_better(self) -> bool:
        pools = [pool for pool, server in self.awaited() if server.silence]
        return self.repeatable and bool(pools) and all(pool.has_healthy_server() for pool in pools)

    def overdue(self) -> ServerError | None:
        for pool, server in self.awaited():
            # The source's part may be over long ago, as an answer that is not streamed shows no progress.
            needed = (pool, server) == self._leased or time.monotonic() - self._delivered_at > ENGINE_PATIENCE_SECONDS
            if needed and server.silence and server.silence.is_overdue:
                return pool.blame(server, server.silence.reason)
        return None


class Attempts:
    """The attempts at one choice or one request. Failures add up over all calls of `run`."""

    def __init__(self) -> None:
        self._failures = 0
        self._running: dict[Attempt, asyncio.Task[Any]] = {}

    async def run(self, work: Callable[[Attempt], Coroutine[Any, Any, T]]) -> T:
        try:
            while True:
                if self._needs_another():
                    attempt = Attempt(self._cancel_all_but)
                    self._running[attempt] = asyncio.create_task(work(attempt))
                await asyncio.wait(self._running.values(), timeout=CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                for attempt, task in list(self._running.items()):
                    try:
                        if task.done():
                            result: T = task.result()
                            return result
                        self._watch(attempt)
                    except ServerError as error:
                        self._count_failure(attempt, error)
                if not self._running:
                    await asyncio.sleep(PAUSE_SECONDS * self._failures)
        finally:
            self._cancel_all_but(None)

    def _needs_another(self) -> bool:
        allowed = self._failures <= MAX_FAILURES and len(self._running) < MAX_AT_ONCE
        return allowed and all(attempt.could_do_better() for attempt in self._running)

    @staticmethod
    def _watch(attempt: Attempt) -> None:
        for _, server in attempt.awaited():
            server.awaited_at = time.monotonic()
        if error := attempt.overdue():
            raise error

    def _count_failure(self, attempt: Attempt, error: ServerError) -> None:
        self._running.pop(attempt).cancel()
        self._failures += 1
        if not attempt.repeatable:
            raise RequestError(503, str(error)) from error
        if self._failures > MAX_FAILURES and not self._running:
            raise RequestError(503, f"gave up after {self._failures} attempts; {error}") from error

    def _cancel_all_but(self, winner: Attempt | None) -> None:
        for attempt in [attempt for attempt in self._running if attempt is not winner]:
            self._running.pop(attempt).cancel()
