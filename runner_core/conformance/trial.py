"""Running one case, and judging every step of it."""

from typing import Any

import torch
from torch import Tensor

from runner_core.conformance.cases import Case, Request
from runner_core.conformance.faults import Fault, describe
from runner_core.conformance.rig import Rig, Subject
from runner_core.conformance.scheduler import SAMPLING, Job, Scheduler
from runner_core.conformance.weights import VOCABULARY
from runner_core.schedule import NewRequest, Schedule
from runner_strategies import Batch, Drafts, Group, Verified

MOST_STEPS = 400
DRAFTS_REPEATED = 12
BYTES_PER_CACHED_TOKEN = 128  # that a pass may take without declaring them


class Trial:
    """One case on one rank. `run` raises `Fault` at the first wrong step."""

    def __init__(self, subject: Subject, case: Case, group: Group) -> None:
        self._subject = subject
        self._case = case
        self._group = group
        self._rig = rig = Rig(subject, case, group, checked=True)
        block_width = rig.selection.proposer.block_width if rig.selection.proposer else 0
        self._scheduler = Scheduler(case, rig.block_size, rig.blocks, rig.checkpoint.max_len, block_width)
        self._drafted: list[tuple[str, list[int], list[int]]] = []  # who, after which tokens, what
        self._propose = rig.runner.hooks.propose
        rig.runner.hooks.propose = self._checked_propose  # type: ignore[method-assign]

    def run(self) -> None:
        scheduler = self._scheduler
        while scheduler.waiting or scheduler.running:
            try:
                self._step()
            except Fault as fault:
                raise Fault(f"in step {scheduler.step}, {fault}") from None
            assert scheduler.step < MOST_STEPS, "the kit's scheduler is stuck"
        proposer = self._rig.selection.proposer
        if proposer is None or proposer.learns or self._rig.checkpoint.sizes.dtype != torch.float32:
            return  # any drafts may depend on the batch, or on rounding
        if proposer.drafter or self._subject.kind.role == "proposer":
            self._repeat_drafts()

    def _step(self) -> None:
        rig, scheduler = self._rig, self._scheduler
        schedule = scheduler.schedule()
        rig.poison(scheduler.released)
        scheduler.released = []
        before = {name: pages.clone() for name, pages in rig.pages.items()}
        rig.runner.execute(schedule)
        if not schedule.tokens:
            return
        result = rig.runner.sample()
        batch, drafts = result.batch, rig.runner.state.pending_drafts()
        jobs = [scheduler.running[request_id] for request_id in batch.request_ids]
        self._judge_phases(batch, jobs, schedule)
        self._judge_writes(before, jobs)
        for index, (job, tokens) in enumerate(zip(jobs, result.tokens(), strict=True)):
            if tokens and result.logprobs:
                scores, start = result.logprobs.wait(), result.logprob_starts[index]
                job.scores += [
                    (scores.ids[row].long(), scores.values[row]) for row in range(start, start + len(tokens))
                ]
            computed = int(batch.query_lens[index] - result.rejected_on_host()[index])
            job.drafts = drafts[job.request_id]
            scheduler.update(job, computed, schedule.tokens[job.request_id] - computed, tokens)
            if job.done:
                self._judge_tokens(job)
            elif tokens:
                self._drafted.append((job.name, list(job.tokens), list(job.drafts)))

    def _checked_propose(self, verified: Verified, count: int) -> Drafts | None:
        drafts = self._propose(verified, count)
        tokens = getattr(drafts, "tokens", None)  # the runner itself reports any other form
        if isinstance(tokens, Tensor) and ((tokens < 0) | (tokens >= VOCABULARY)).any():
            raise Fault(f"the drafts {tokens.tolist()} are not all ids below {VOCABULARY}")
        return drafts

    def _judge_phases(self, batch: Batch, jobs: list[Job], schedule: Schedule) -> None:
        hears_of_transfers = self._subject.kind.role == "classify" and hasattr(self._subject.kind, "request_receiving")
        for index, job in enumerate(jobs):
            decodes = job.computed >= job.admitted_with or (hears_of_transfers and job.request_id in schedule.receiving)
            if index < batch.num_decodes and job.computed == 0:
                raise Fault(f"the fresh prompt of {job.name} was classified as decode")
            if index >= batch.num_decodes and decodes:
                raise Fault(f"{job.name} has only its newest token to compute, but was classified as prefill")

    def _judge_writes(self, before: dict[str, Tensor], jobs: list[Job]) -> None:
        """Only the step's blocks may change. Block 0 is reserved for padding, and a drafter may redo earlier blocks."""
        for name, pages in self._rig.pages.items():
            target, allowed = self._rig.target, {0}
            is_targets = name in target.entries or name in target.states
            for job in jobs:
                first = job.computed // self._rig.block_size if is_targets else 0
                allowed.update((job.state_blocks if name in target.states else job.blocks)[first:])
            changed = (pages.view(torch.uint8) != before[name].view(torch.uint8)).flatten(1).any(1).nonzero().flatten()
            if stray := set(changed.tolist()) - allowed:
                raise Fault(f"block {min(stray)} of the cache {name} changed, though no token of the step goes there")

    def _judge_tokens(self, job: Job) -> None:
        model, first = self._rig.checkpoint, job.request.prompt
        expected, tolerance = self._rig.logprobs(job.tokens[:-1])[first - 1 :], model.sizes.tolerance
        for position, ((ids, values), row) in enumerate(zip(job.scores, expected, strict=True), first):
            where, token = f"token {position} of {job.name}", job.tokens[position]
            if not torch.allclose(values, row[ids], rtol=0, atol=tolerance):
                raise Fault(f"{where} has the logprobs {_rounded(values)}, and the reference {_rounded(row[ids])}")
            if row[token] < row.max() - 2 * tolerance:
                raise Fault(f"{where} is {token}, and the reference's is {int(row.argmax())}")

    def _repeat_drafts(self) -> None:
        """Drafts cannot change the output, so they are compared with those of the same text alone and in one piece."""
        plain = Case(self._case.family, (Request(1, 1),), proposer=self._case.proposer, drafts=self._case.drafts)
        proposer: Any = self._rig.selection.proposer
        for name, tokens, drafts in self._drafted[:: len(self._drafted) // DRAFTS_REPEATED + 1]:
            if proposer.drafter and drafts and len(tokens) - 1 + len(drafts) > proposer.drafter.max_len:
                raise Fault(f"{name} got drafts after {len(tokens)} tokens, beyond the drafter's limit")
            alone = _drafts_alone(Rig(self._subject, plain, self._group), tokens)
            may_be_fewer = self._case.adaptive or proposer.drafter
            if drafts != (alone[: len(drafts)] if may_be_fewer else alone):
                raise Fault(f"{name} got the drafts {drafts} after {len(tokens)} tokens, but {alone} when it ran alone")


def _judge_scratch(subject: Subject, case: Case, group: Group) -> None:
    """A long context may add to a pass's memory only what the plugin declares in `scratch_bytes`."""
    rig = Rig(subject, case, group, case.context)
    short, long = (rig.runner.target.measure_prefill(case.chunk, cached) for cached in (0, case.context - case.chunk))
    declared = rig.selection.plugins[subject.name].scratch_bytes()
    if long - short > declared + BYTES_PER_CACHED_TOKEN * case.context:
        raise Fault(f"the context makes a pass take {long - short} more bytes, but scratch_bytes is {declared}")


def _drafts_alone(rig: Rig, tokens: list[int]) -> list[int]:
    blocks = [list(range(1, rig.blocks // 2 + 1))] * len(rig.runner.state.tables)
    prompt = NewRequest("alone", tokens[:-1], len(tokens) - 1, 0, blocks, SAMPLING)
    rig.runner.execute(Schedule(tokens={"alone": len(prompt.tokens)}, added=[prompt]))
    rig.runner.sample()
    return rig.runner.state.pending_drafts()["alone"]


def _rounded(values: Tensor) -> list[float]:
    return [round(value, 3) for value in values.tolist()]


@torch.inference_mode()
def run_case(subject: Subject, case: Case, group: Group) -> None:
    """Raises `Fault` for a wrong result. Any other error is the runner's or a plugin's own."""
    if case.context:
        _judge_scratch(subject, case, group)
    else:
        Trial(subject, case, group).run()


def failure_of(subject: Subject, case: Case, group: Group) -> str | None:
    """Why the case fails, or None if it passes."""
    try:
        run_case(subject, case, group)
    except Exception as error:
        return describe(error)
    return None
