"""A small scheduler that follows a test case, and tells the runner only what vLLM's scheduler would."""

import random
from collections.abc import Sequence

from attrs import define, field
from torch import Tensor

from runner_core.conformance.cases import MAX_REQUESTS, RECURRENT, Case, Request
from runner_core.conformance.weights import VOCABULARY
from runner_core.sampling.options import SamplingOptions
from runner_core.schedule import NewRequest, Progress, Schedule

SAMPLING = SamplingOptions(logprobs=2)


@define(eq=False)
class Job:
    """One request of a case, with the scheduler's state for it."""

    name: str
    request_id: str
    request: Request
    tokens: list[int]
    waits_for: "Job | None" = None  # the job that must finish before this one starts
    cache_recipient: "Job | None" = None  # the job that takes over this one's blocks when it finishes
    computed: int = 0
    unreported_rejections: int = 0  # rejected drafts that an async scheduler still counts as computed
    blocks: list[int] = field(factory=list)
    state_blocks: list[int] = field(factory=list)  # of a recurrent layer
    stops_at: int = 0  # if not 0, it ends with this many tokens computed, so that its state is the one after them
    drafts: Sequence[int] = ()
    admitted_with: int = 0  # how many tokens it had when it was last added to the runner
    preempted: bool = False
    scores: list[tuple[Tensor, Tensor]] = field(factory=list)  # for each output token: some ids, and their logprobs

    @property
    def done(self) -> bool:
        return 0 < self.stops_at <= self.computed or len(self.tokens) >= self.request.prompt + self.request.output


def _cached_tokens(request: Request) -> int:
    return request.prompt - 1 if request.received else request.cached


def _jobs(requests: Sequence[Request], has_states: bool) -> list[Job]:
    """Makes a job for each request.

    A request that starts with a cache gets a donor job, which fills that cache first.
    """
    jobs: list[Job] = []
    for index, request in enumerate(requests):
        prompt = random.Random(request.prompt + 100 * request.arrives).choices(range(VOCABULARY), k=request.prompt)
        previous = jobs[-1] if request.reuses_id and jobs else None
        job = Job(f"request {index}", previous.request_id if previous else str(index), request, prompt, previous)
        if request.cached or request.received:
            donor = Request(request.prompt, 1)
            name = f"the first use of prompt {index}"
            job.waits_for = Job(name, f"donor{index}", donor, list(prompt), waits_for=previous, cache_recipient=job)
            if has_states:
                job.waits_for.stops_at = _cached_tokens(request)
            jobs.append(job.waits_for)
        jobs.append(job)
    return jobs


class Scheduler:
    """Schedules a case's requests with chunked prefill, drafts, preemption and cache hits."""

    def __init__(self, case: Case, block_size: int, blocks: int, max_len: int, block_width: int = 0) -> None:
        self._max_len = max_len
        self._case = case
        self._has_states = case.family in RECURRENT
        self._block_size = block_size
        self._drafts = case.drafts if case.proposer else 0
        self._lookahead = max(self._drafts, block_width)
        # The last block is used first. A write to slot -1 would land in it, and so is noticed.
        self._free = list(range(1, blocks))
        self._finished: list[str] = []
        self.waiting = _jobs(case.requests, self._has_states)
        self.running: dict[str, Job] = {}
        self.released: list[int] = []  # freed blocks, which the caller overwrites so that stale reads show
        self.step = -1

    def schedule(self) -> Schedule:
        """Returns the next step. Running requests get the token budget first, and then those that have arrived."""
        self.step += 1
        preempted = [job for job in self.running.values() if self._due_for_preemption(job)]
        for job in preempted:
            del self.running[job.request_id]
            job.preempted, job.computed, job.unreported_rejections, job.drafts = True, 0, 0, ()
            self._release(job)
        budget = self._case.chunk
        tokens, draft_room, continuing, added = {}, {}, [], []
        for request_id, job in [*self.running.items(), *((job.request_id, job) for job in self._ready())]:
            new = request_id not in self.running
            uncomputed = len(job.tokens) - job.computed
            position = job.computed + job.unreported_rejections
            job.unreported_rejections = 0
            drafts = len(job.drafts)
            if self._case.overlapped or (new and job.request.received and not job.preempted):
                # Here vLLM reserves draft tokens for a decoding request without knowing whether it has any.
                drafts = self._drafts if uncomputed == 1 else 0
            count = min(uncomputed + drafts, budget, (job.stops_at or self._max_len - 1) - position)
            if count < 1:
                continue
            budget -= count
            tokens[request_id], draft_room[request_id] = count, max(count - uncomputed, 0)
            blocks = [self._grow(job.blocks, min(position + count + self._lookahead, self._max_len))]
            if self._has_states:
                blocks.append(self._grow(job.state_blocks, position + count + self._drafts * self._block_size))
            if new:
                self.waiting.remove(job)
                self.running[request_id], job.admitted_with = job, len(job.tokens)
                all_blocks = [list(job.blocks), list(job.state_blocks)][: len(blocks)]
                added.append(
                    NewRequest(request_id, list(job.tokens), job.request.prompt, position, all_blocks, SAMPLING)
                )
            else:
                continuing.append((request_id, position, blocks))
        self.waiting += preempted
        finished, self._finished = self._finished, []
        return Schedule(
            tokens=tokens,
            draft_room=draft_room,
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
        """Returns the waiting jobs that may start in this step."""
        ready = [
            job
            for job in self.waiting
            if job.request.arrives <= self.step and (not job.waits_for or job.waits_for.done)
        ]
        return ready[: MAX_REQUESTS - len(self.running)]

    def _grow(self, blocks: list[int], length: int) -> list[int]:
        """Allocates blocks until the list has enough for `length` tokens, and returns the new ones."""
        new = [self._free.pop() for _ in range(-(-length // self._block_size) - len(blocks))]
        blocks += new
        return new

    def _release(self, job: Job) -> None:
        self._free += job.blocks + job.state_blocks
        self.released += job.blocks + job.state_blocks
        job.blocks, job.state_blocks = [], []

    def update(self, job: Job, computed: int, rejected: int, tokens: Sequence[int]) -> None:
        """Applies a step's result to a job. `computed` counts the step's tokens that stay in the cache."""
        job.computed += computed
        job.tokens += tokens
        job.unreported_rejections = rejected if self._case.overlapped else 0
        if job.done:
            del self.running[job.request_id]
            self._finished.append(job.request_id)
            if recipient := job.cache_recipient:
                recipient.blocks, job.blocks = job.blocks, []
                recipient.state_blocks, job.state_blocks = job.state_blocks, []
                recipient.computed = _cached_tokens(recipient.request)
            self._release(job)
