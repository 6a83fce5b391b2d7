"""Two processes joined by gloo, for plugins that share work between ranks."""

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

PATIENCE = 60  # seconds for a case
GRACE = 1  # seconds for a rank to finish after the other has failed


def _serve(rank: int, folder: str, subject: Subject, pipe: Connection) -> None:
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    both = Group(rank, 2, dist.group.WORLD, dist.group.WORLD)
    while True:
        pipe.send(failure_of(subject, pipe.recv(), both))


class Pair:
    """Runs cases on both ranks. One that fails alone leaves the other waiting, so then both are started anew."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._processes: dict[Any, Any] = {}  # by pipe

    def _start(self) -> None:
        self._folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context("spawn")
        for rank in range(2):
            ours, theirs = context.Pipe()
            self._processes[ours] = context.Process(
                target=_serve, args=(rank, self._folder.name, self._subject, theirs), daemon=True
            )
            self._processes[ours].start()
            theirs.close()

    def failure_of(self, case: Case) -> str | None:
        if not self._processes:
            self._start()
        pending, failure = dict(zip(self._processes, range(2), strict=True)), None
        try:
            for pipe in pending:
                pipe.send(case)
            while pending and (ready := wait(pending, GRACE if failure else PATIENCE)):
                pipe = next(pipe for pipe in pending if pipe in ready)
                if answer := pipe.recv():
                    failure = failure or f"on rank {pending[pipe]}, {answer}"
                del pending[pipe]
        except (EOFError, OSError):
            failure = failure or "a rank's process ended"
        if pending:
            self.close()
            return failure or f"the ranks did not finish within {PATIENCE} s; do they call the same collectives?"
        return failure

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = {}
