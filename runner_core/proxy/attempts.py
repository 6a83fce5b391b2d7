"""Retries and hedged requests: runs a piece of work until some server completes it.

A frozen server looks the same from outside as one in a long step. So an attempt that waits for a silent server is not
cancelled. A second attempt starts on another server, and the first one to deliver wins.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from runner_core.proxy.errors import RequestError, ServerError
from runner_core.proxy.probe import ENGINE_PATIENCE_SECONDS
from runner_core.proxy.upstream import Pool, Server

MAX_FAILURES = 4  # server failures that are retried for one choice
MAX_AT_ONCE = 3
PAUSE_SECONDS = 0.1  # the back-off grows by this much with each failure, or each hand-back without progress
CHECK_SECONDS = 0.5  # between checks on the running attempts
QUIET_SECONDS = 1.0  # an attempt counts as waiting once it has delivered nothing for this long
T = TypeVar("T")


class Attempt:
    """One try at the work. It records which servers it depends on, and when it last made progress."""

    def __init__(self, cancel_rivals: Callable[["Attempt"], None]) -> None:
        self._cancel_rivals = cancel_rivals
        self._delivered_at = time.monotonic()
        self._leased: tuple[Pool, Server] | None = None
        self._kv_source: tuple[Pool, Server] | None = None
        self.repeatable = True  # false once the client has something that another attempt could not continue

    @contextmanager
    def lease(self, pool: Pool) -> Iterator[Server]:
        """Picks a server from the pool, and notes that this attempt now depends on it."""
        with pool.lease() as server:
            self._leased = pool, server
            yield server

    def expect_transfer_from(self, pool: Pool, server: Server) -> None:
        """Notes that this attempt still depends on the prefill server, until its first output.

        If that server freezes, the decode server waits for the KV transfer and still looks healthy itself.
        """
        self._kv_source = pool, server

    def claim(self) -> None:
        """Records progress and cancels the other attempts. Call it before sending anything to the client."""
        self._delivered_at, self._kv_source = time.monotonic(), None
        self._cancel_rivals(self)

    def awaited_servers(self) -> list[tuple[Pool, Server]]:
        """Returns the servers that this attempt waits for. There are none if it has made progress recently."""
        is_waiting = time.monotonic() - self._delivered_at > QUIET_SECONDS
        return [pair for pair in (self._leased, self._kv_source) if pair and is_waiting]

    def should_hedge(self) -> bool:
        """Whether to start another attempt, because this one waits for a silent server and a healthy one exists."""
        pools = [pool for pool, server in self.awaited_servers() if server.silence]
        return self.repeatable and bool(pools) and all(pool.has_healthy_server() for pool in pools)

    def timeout_error(self) -> ServerError | None:
        """Returns an error if this attempt needs a server that has been silent past its deadline."""
        for pool, server in self.awaited_servers():
            # The KV transfer may have finished long ago, since an answer that is not streamed shows no progress. So the
            # prefill server is blamed only after a long wait.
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
        """Returns the result of the first attempt that succeeds.

        A `ServerError` is retried. Raises `RequestError` after too many, or if the failed attempt is not repeatable.
        """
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
        """Whether to start an attempt now: either none is running, or each running one should be hedged."""
        allowed = self._failures <= MAX_FAILURES and len(self._running) < MAX_AT_ONCE
        return allowed and all(attempt.should_hedge() for attempt in self._running)

    @staticmethod
    def _watch(attempt: Attempt) -> None:
        """Tells the probes which servers are waited for, and raises if the attempt has timed out."""
        for _, server in attempt.awaited_servers():
            server.awaited_at = time.monotonic()
        if error := attempt.timeout_error():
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
