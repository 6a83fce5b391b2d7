"""Runs cases on two processes joined by gloo, to check plugins that share work between ranks."""

from functools import partial

import torch
import torch.distributed as dist

from runner_core.conformance.cases import Case
from runner_core.conformance.faults import Fault
from runner_core.conformance.processes import RankProcesses
from runner_core.conformance.rig import Subject
from runner_core.conformance.trial import run_case
from runner_strategies import Group

CASE_TIMEOUT_SECONDS = 60


def _join(rank: int, address: str) -> Group:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    return Group(rank, 2, dist.group.WORLD, dist.group.WORLD)


class Pair(RankProcesses):
    """Two ranks that run each case together."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(2, _join, CASE_TIMEOUT_SECONDS)
        self._subject = subject

    def failure_of(self, case: Case) -> str | None:
        """Runs a case on both ranks. Returns the first failure, or None if both pass."""
        try:
            self.call(partial(run_case, self._subject, case))
        except Fault as fault:
            return str(fault)
        return None
