"""Processes that run checks, so that a crash or a hang ends only the check that caused it."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from runner_core.conformance.faults import Fault, Skipped, describe

GRACE_SECONDS = 1  # how long a rank may take to finish after another has failed

Start = Callable[[int, str], Any]  # a rank and the address at which the ranks meet -> what its checks are given


def _serve(start: Start, rank: int, folder: str, pipe: Connection) -> None:
    """The main function of one rank. It runs each function that arrives, and sends back its result or its error."""
    os.setsid()  # so that the processes that it starts can be ended with it
    os.dup2(2, 1)  # libraries print, and stdout is for the results
    tempfile.tempdir = folder  # a killed process cannot remove its own files
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    state = None
    with suppress(EOFError, BrokenPipeError):  # the parent has ended
        while function := pipe.recv():
            try:
                if state is None:
                    state = start(rank, f"file://{folder}/store")
                answer = function(state)
            except Skipped as skipped:
                answer = skipped
            except Exception as error:
                answer = Fault(describe(error))
            pipe.send(answer)


class RankProcesses:
    """One process for each rank, reused from call to call.

    A rank that fails alone leaves the others waiting in a collective. All are then killed, and the next call starts new
    ones.
    """

    def __init__(self, size: int, start: Start, timeout_seconds: float) -> None:
        self._size, self._start, self._timeout_seconds = size, start, timeout_seconds
        self._processes: dict[Connection, Any] = {}

    @property
    def are_running(self) -> bool:
        return bool(self._processes)

    def _spawn(self) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        context = multiprocessing.get_context("spawn")
        for rank in range(self._size):
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_serve, args=(self._start, rank, self._folder.name, child_end))
            process.start()
            self._processes[parent_end] = process
            child_end.close()

    def call(self, function: Callable[[Any], Any]) -> Any:
        """Runs the function on every rank, and returns the first rank's result. Raises `Fault` or `Skipped`."""
        if not self._processes:
            self._spawn()
        pending = {pipe: rank for rank, pipe in enumerate(self._processes)}
        for pipe in pending:
            with suppress(OSError):  # its process has ended, which reading from it shows
                pipe.send(function)
        answers: dict[int, Any] = {}
        failure, deadline = None, time.monotonic() + self._timeout_seconds
        while pending and (ready := wait(pending, GRACE_SECONDS if failure else deadline - time.monotonic())):
            pipe = cast(Connection, min(ready, key=pending.__getitem__))  # type: ignore[arg-type]
            rank = pending[pipe]
            where = f"on rank {rank}, " if self._size > 1 else ""
            try:
                answers[rank] = pipe.recv()
            except (EOFError, OSError):
                failure = failure or f"{where}the process {self._how_it_ended(pipe)}"
                break
            del pending[pipe]
            if isinstance(answers[rank], Fault):
                failure = failure or f"{where}{answers[rank]}"
        if pending:
            self.close()
            hint = "; do the ranks call the same collectives?" if self._size > 1 else ""
            failure = failure or f"it did not finish within {self._timeout_seconds} s{hint}"
        if failure:
            raise Fault(failure)
        if isinstance(answers[0], Skipped):
            raise answers[0]
        return answers[0]

    def _how_it_ended(self, pipe: Connection) -> str:
        self._processes[pipe].join(GRACE_SECONDS)
        status = self._processes[pipe].exitcode
        if status is None:
            return "ended"
        return f"ended with status {status}" if status >= 0 else f"was ended by {signal.Signals(-status).name}"

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            with suppress(ProcessLookupError, PermissionError):  # it has left no other process
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = {}
