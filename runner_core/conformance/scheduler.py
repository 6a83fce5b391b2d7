"""A scheduler that does what a case says, and tells the runner only what vLLM's would."""

import random
from collections.abc import Sequence

from attrs import define, field
from torch import Tensor

from runner_core.conformance.cases import MAX_REQUESTS, Case, Request
from runner_core.conformance.weights import VOCABULARY
from runner_core.sampling.options import SamplingOptions
from runner_core.schedule import NewRequest, Progress, Schedule

SAMPLING = SamplingOptions(logprobs=2)


@define(eq=False)
class Job:
    name: str
    request_id: str
    request: Request
    tokens: list[int]
    after: "Job | None" = None  # may start only when this one has finished
    heir: "Job | None" = None  # gets this one's cache
    computed: int = 0
    overshoot: int = 0  # rejected drafts that an overlapped scheduler has not heard of
    blocks: list[int] = field(factory=list)
    drafts: Sequence[int] = ()
    admitted_with: int = 0  # tokens
    preempted: bool = False
    scores: list[tuple[Tensor, Tensor]] = field(factory=list)  # for each output token: some ids, and their logprobs

    @property
    def done(self) -> bool:
        return len(self.tokens) >= self.request.prompt + self.request.output


def _jobs(requests: Sequence[Request]) -> list[Job]:
    jobs: list[Job] = []
    for index, request in enumerate(requests):
        prompt = random.Random(request.prompt + 100 * request.arrives).choices(range(VOCABULARY), k=request.prompt)
        before = jobs[-1] if request.reuses_id and jobs else None
        job = Job(f"request {index}", before.request_id if before else str(index), request, prompt, before)
        if request.cached or request.received:
            donor = Request(request.prompt, 1)
            job.after = Job(f"the first use of prompt {index}", f"donor{index}", donor, list(prompt), before, job)
            jobs.append(job.after)
        jobs.append(job)
    return jobs


class Scheduler:
    def __init__(self, case: Case, block_size: int, blocks: int, max_len: int) -> None:
        self._max_len = max_len
        self._case = case
        self._block_size = block_size
        self._lookahead = case.drafts if case.proposer else 0
        self._free = list(range(1, blocks))  # the last goes first, as that is where slot -1 would land
        self._finished: list[str] = []
        self.waiting = _jobs(case.requests)
        self.running: dict[str, Job] = {}
        self.released: list[int] = []  # blocks, for the caller to spoil
        self.step = -1

    def schedule(self) -> Schedule:
        self.step += 1
        preempted = [job for job in self.running.values() if self._due_for_preemption(job)]
        for job in preempted:
            del self.running[job.request_id]
            job.preempted, job.computed, job.overshoot, job.drafts = True, 0, 0, ()
            self._release(job)
        budget, tokens, room, continuing, added = self._case.chunk, {}, {}, [], []
        for key, job in [*self.running.items(), *((job.request_id, job) for job in self._ready())]:
            new, known, at = key not in self.running, len(job.tokens) - job.computed, job.computed + job.overshoot
            drafts = len(job.drafts)
            if self._case.overlapped or (new and job.request.received and not job.preempted):
                drafts = self._lookahead * (known == 1)  # room, whether or not there are any
            count, job.overshoot = min(known + drafts, budget, self._max_len - 1 - at), 0
            if count < 1:
                continue
            budget -= count
            tokens[key], room[key] = count, max(count - known, 0)
            blocks = self._grow(job, min(at + count + self._lookahead, self._max_len))
            if new:
                self.waiting.remove(job)
                self.running[key], job.admitted_with = job, len(job.tokens)
                added.append(NewRequest(key, list(job.tokens), job.request.prompt, at, [list(job.blocks)], SAMPLING))
            else:
                continuing.append((key, at, [blocks]))
        self.waiting += preempted
        finished, self._finished = self._finished, []
        return Schedule(
            tokens=tokens,
            draft_room=room,
            receiving=[
                new.request_id for new in added if new.computed and self.running[new.request_id].request.received
            ],
            finished=finished,
            preempted=[job.request_id for job in preempted],
            added=added,
            continuing=Progress(*zip(*continuing, strict=True)),
        )

    def _due_for_preemption(self, job: Job) -> bool:
        return not job.preempted and 0 < job.request.preempted_after <= len(job.tokens) - job.request.prompt

    def _ready(self) -> list[Job]:
        ready = [job for job in self.waiting if job.request.arrives <= self.step and (not job.after or job.after.done)]
        return ready[: MAX_REQUESTS - len(self.running)]

    def _grow(self, job: Job, length: int) -> list[int]:
        new = [self._free.pop() for _ in range(-(-length // self._block_size) - len(job.blocks))]
        job.blocks += new
        return new

    def _release(self, job: Job) -> None:
        self._free += job.blocks
        self.released += job.blocks
        job.blocks = []

    def update(self, job: Job, computed: int, rejected: int, tokens: Sequence[int]) -> None:
        """`computed` counts the step's tokens that stay in the cache."""
        job.computed += computed
        job.tokens += tokens
        job.overshoot = rejected if self._case.overlapped else 0
        if job.done:
            del self.running[job.request_id]
            self._finished.append(job.request_id)
            if heir := job.heir:
                heir.blocks, job.blocks = job.blocks, []
                heir.computed = heir.request.prompt - 1 if heir.request.received else heir.request.cached
            self._release(job)
