"""Health probes, which notice when a server goes silent and when it is back.

vLLM's front end answers `/health` by itself, so that route misses a frozen engine. The engine answers
`/health_generate` between two steps. That costs an idle engine a forward pass, so it is used only while a request
waits.
"""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from statistics import median

import aiohttp

from runner_core.proxy.upstream import Pool, Server, Silence

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 2.0
ENGINE_SECONDS = 4.0  # how long vLLM's front end waits for its engine to answer a probe
FRONT_END_SECONDS = 6.0  # how long we wait for the front end, which also reports an engine's time-out
# How long a request waits for a silent server when it has no other. An engine gets longer, because it may only be in a
# long step.
FRONT_END_PATIENCE_SECONDS = 20.0
ENGINE_PATIENCE_SECONDS = 600.0


async def _ask(session: aiohttp.ClientSession, server: Server, *, engine: bool) -> tuple[int, str | None]:
    """Sends one probe. Returns its HTTP status, and vLLM's reason if the engine is not ready."""
    path = f"/health_generate?timeout_s={ENGINE_SECONDS}" if engine else "/health"
    timeout = aiohttp.ClientTimeout(total=FRONT_END_SECONDS, ceil_threshold=FRONT_END_SECONDS + 1)
    async with session.get(server.url + path, timeout=timeout, allow_redirects=False) as response:
        explained = response.status == 503 and response.content_type == "application/json"
        return response.status, (await response.json()).get("reason") if explained else None


async def any_is_healthy(session: aiohttp.ClientSession, pool: Pool, *, engine: bool) -> bool:
    """Whether any server of the pool passes a probe now. With `engine`, its engine must answer too."""

    async def is_healthy(server: Server) -> bool:
        with suppress(TimeoutError, aiohttp.ClientError, ValueError):
            status, _ = await _ask(session, server, engine=engine)
            return status == 200
        return False

    return await pool.find(is_healthy) is not None


class Probe:
    """Probes one server periodically, and keeps its `silence` up to date."""

    def __init__(self, session: aiohttp.ClientSession, server: Server) -> None:
        self._session = session
        self._server = server
        self._unanswered_since: float | None = None
        # How long the last few answers took. The list is short, so that an old freeze is soon forgotten.
        self._delays = deque([0.0] * 5, maxlen=5)

    async def run(self) -> None:
        while True:
            started = time.monotonic()
            self._record(await self._check(started))
            await asyncio.sleep(started + INTERVAL_SECONDS - time.monotonic())

    async def _check(self, started: float) -> Silence | None:
        """Probes the server once. Returns why it counts as silent, or None if it does not."""
        # Probe the engine if the last probe went unanswered, or if a request has been waiting for this server.
        engine = self._unanswered_since is not None or self._server.awaited_at > started - INTERVAL_SECONDS
        since = self._unanswered_since = self._unanswered_since or started
        try:
            status, reason = await _ask(self._session, self._server, engine=engine)
        except (TimeoutError, aiohttp.ClientError, ValueError) as error:
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
            if isinstance(cause, OSError) and not isinstance(cause, ConnectionError):  # a time-out, or no route
                return self._front_end_silence(started)
            # The connection was refused or broke. Either the process is gone and its requests fail anyway, or it is
            # finishing them before it stops. Neither is silence.
            status, reason = 503, None
        if reason == "sleeping":
            return Silence("its engine is asleep or paused", since + ENGINE_PATIENCE_SECONDS)
        if reason == "probe_timeout":
            if time.monotonic() - since < 2 * median(self._delays):  # its steps are usually this long
                return None
            return Silence("its engine has stopped answering", since + ENGINE_PATIENCE_SECONDS)
        if status >= 500:
            self._server.failed_at = time.monotonic()
        else:
            self._delays.append(time.monotonic() - since)
        self._unanswered_since = None
        return None

    def _front_end_silence(self, started: float) -> Silence:
        """Returns the silence of a front end that gave no answer. An earlier deadline is never extended."""
        deadline = started + FRONT_END_PATIENCE_SECONDS
        earlier = self._server.silence
        return Silence("it has stopped answering", min(deadline, earlier.deadline) if earlier else deadline)

    def _record(self, silence: Silence | None) -> None:
        if silence and not self._server.silence:
            logger.warning("Avoiding %s: %s", self._server.url, silence.reason)
        elif self._server.silence and not silence:
            logger.warning("%s is no longer silent", self._server.url)
        self._server.silence = silence
