"""Runs cases on two processes joined by gloo, to check plugins that share work between ranks."""

import multiprocessing
import os
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from runner_core.conformance.cases import Case
from runner_core.conformance.rig import Subject
from runner_core.conformance.trial import failure_of
from runner_strategies import Group

CASE_TIMEOUT_SECONDS = 60
GRACE_SECONDS = 1  # how long a rank may take to finish after the other has failed


def _serve(rank: int, folder: str, subject: Subject, pipe: Connection) -> None:
    """The main function of one rank. It runs each case that arrives on the pipe, and sends back its failure or None."""
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    group = Group(rank, 2, dist.group.WORLD, dist.group.WORLD)
    while True:
        pipe.send(failure_of(subject, pipe.recv(), group))


class Pair:
    """Two rank processes, which are reused from case to case.

    A rank that fails alone leaves the other waiting in a collective. Both are then killed, and the next case starts new
    ones.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._processes: dict[Any, Any] = {}  # by pipe

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        for rank in range(2):
            parent_end, child_end = context.Pipe()
            self._processes[parent_end] = context.Process(
                target=_serve, args=(rank, self._folder.name, self._subject, child_end), daemon=True
            )
            self._processes[parent_end].start()
            child_end.close()

    def failure_of(self, case: Case) -> str | None:
        """Runs a case on both ranks. Returns the first failure, or None if both pass."""
        if not self._processes:
            self._start()
        pending = {pipe: rank for rank, pipe in enumerate(self._processes)}
        failure = None
        try:
            for pipe in pending:
                pipe.send(case)
            while pending and (ready := wait(pending, GRACE_SECONDS if failure else CASE_TIMEOUT_SECONDS)):
                pipe = next(pipe for pipe in pending if pipe in ready)
                if answer := pipe.recv():
                    failure = failure or f"on rank {pending[pipe]}, {answer}"
                del pending[pipe]
        except (EOFError, OSError):
            failure = failure or "a rank's process ended"
        if pending:
            self.close()
            hung = f"the ranks did not finish within {CASE_TIMEOUT_SECONDS} s; do they call the same collectives?"
            return failure or hung
        return failure

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = {}
