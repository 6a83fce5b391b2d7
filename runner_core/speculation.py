"""Asking the proposer for drafts after each step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from attrs import asdict, evolve
from torch import Tensor

from runner_core.blame import PluginError
from runner_core.draft_budget import DraftBudget
from runner_core.model_path import Counts, Model, ModelPath
from runner_core.sampling.result import StepResult
from runner_core.sampling.sampler import Sampler
from runner_core.selection import Selection
from runner_core.state import RequestState
from runner_graph.shapes import query_lens
from runner_strategies import Batch, Drafts, Verified


def _problem_with(drafts: object, requests: int, count: int, device: torch.device) -> str | None:
    if not isinstance(drafts, Drafts):
        return f"it must return Drafts or None, not {type(drafts).__name__}"
    tokens: object = drafts.tokens
    if not isinstance(tokens, Tensor):
        return f"Drafts.tokens must be a tensor, not {type(tokens).__name__}"
    if tokens.is_floating_point() or tokens.dtype == torch.bool or tokens.device.type != device.type:
        return f"Drafts.tokens must be integers on the {device.type}, not {tokens.dtype} on the {tokens.device.type}"
    if tokens.dim() != 2 or len(tokens) != requests or tokens.shape[1] > count:
        return f"it was asked for [{requests}, at most {count}] drafts, and gave {list(tokens.shape)}"
    if drafts.lengths is None:
        return None
    if isinstance(drafts.lengths, Tensor) and not drafts.lengths.is_cpu:
        return "Drafts.lengths must be on the host"
    lengths = np.asarray(drafts.lengths)
    if lengths.shape != (requests,) or (requests and lengths.dtype.kind not in "iu"):
        return f"Drafts.lengths must be {requests} integers, not {lengths.dtype} of shape {list(lengths.shape)}"
    return None


def _draft_paths(passes: Sequence[Model], state: RequestState, selection: Selection) -> list[ModelPath]:
    paths: list[ModelPath] = []
    if (proposer := selection.proposer) is None:
        return paths
    usual_lens = query_lens(selection.engine.max_drafts + 1 + proposer.extra_tokens)
    for model in passes:
        lens = [model.query_len] if model.query_len else usual_lens
        plan = selection.graph_plan(lens, model.min_tokens, eager=proposer.speculation.enforce_eager)
        if model.query_len:
            plan = evolve(plan, shapes=tuple(shape for shape in plan.shapes if not shape.mixed))
        paths.append(ModelPath("drafter", model, plan, state, selection, same_model=paths[0] if paths else None))
    return paths


class Speculator:
    """Calls the proposer, checks its drafts and stores them. Without a proposer it does nothing."""

    def __init__(
        self, selection: Selection, state: RequestState, sampler: Sampler, target: Model, draft_passes: Sequence[Model]
    ) -> None:
        self._state = state
        self._sampler = sampler
        self._hooks = selection.hooks
        self._proposer = proposer = selection.proposer
        self._name = proposer.speculation.method if proposer else ""
        self._greedy = bool(proposer and proposer.speculation.greedy_drafts)
        self._vocab_size = selection.engine.model.vocab_size
        self._unobserved: StepResult | None = None
        self._most_by_batch_size = proposer.speculation.tokens_by_batch_size if proposer else ()
        self.paths = _draft_paths(draft_passes, state, selection)
        self.budget = DraftBudget([0], selection.backend.free_tokens, 0.0, adaptive=False)
        if proposer is None:
            return
        if self.paths:
            proposer.drafter, proposer.drafters = self.paths[0], self.paths
        draft_bytes = draft_passes[0].weight_bytes if draft_passes else 0
        self.budget = DraftBudget(
            [proposer.draft_passes(count) for count in range(selection.engine.max_drafts + 1)],
            selection.backend.free_tokens,
            draft_bytes / (target.weight_bytes * selection.ranks.pipeline.size),
            adaptive=proposer.options.adaptive,
            block_width=proposer.block_width,
        )

    def propose(self, batch: Batch, features: Tensor, result: StepResult) -> None:
        if self._proposer is None:
            return
        self._observe()  # counts the previous step, whose results can be read without waiting for the device
        self._unobserved = result
        verified = self._verified(batch, features, result)
        rows = verified.following.rows
        most = self._most_by_batch_size[len(batch.rows)] if self._most_by_batch_size else self._state.max_drafts
        count = self.budget.choose(len(rows), most) if len(rows) else 0
        if (drafts := self._hooks.propose(verified, count)) is not None:
            self._state.store_drafts(rows, self._checked(drafts, len(rows), count))
        self.dummy_run()

    def dummy_run(self) -> None:
        """Joins the draft passes of other data-parallel replicas, each of which chooses its own number of drafts."""
        while self.paths and self.paths[0].dummy_run():
            pass

    def _verified(self, batch: Batch, features: Tensor, result: StepResult) -> Verified:
        sampling = batch.samples.nonzero()[0]
        sampled = batch if len(sampling) == len(batch.rows) else batch.take(sampling)
        following = evolve(
            sampled,
            query_lens=np.ones_like(sampled.rows),
            draft_lens=np.zeros_like(sampled.rows),
            anchors=self._state.computed,
            positions_bound=sampled.positions_bound + sampled.query_lens,
            exact=sampled.exact and result.rejected is None,
            num_decodes=len(sampled.rows),
            hidden=None,
        )
        last = self._state.backend.upload(batch.query_lens.cumsum() - 1)
        if result.rejected is not None:
            last = last - result.rejected
        if sampled is not batch:
            last = last[self._state.backend.upload(sampling)]
        return Verified(
            batch=batch,
            features=features,
            following=following,
            last_kept=last,
            rows=self._state.backend.upload(following.rows),
            tokens=self._state.tokens,
            choose=self._likeliest if self._greedy else partial(self._sampler.choices.choose, following.rows),
        )

    def _likeliest(self, logits: Tensor, positions: Tensor) -> Tensor:
        return self._state.backend.pick(logits)

    def _checked(self, drafts: Drafts, requests: int, count: int) -> Drafts:
        if problem := _problem_with(drafts, requests, count, self._state.backend.device):
            raise PluginError(self._name, "propose", problem)
        lengths = None if drafts.lengths is None else np.clip(drafts.lengths, 0, drafts.tokens.shape[1])
        return Drafts(drafts.tokens.clamp(0, self._vocab_size - 1), lengths)  # an invalid id must not reach the model

    def _observe(self) -> None:
        if (result := self._unobserved) is not None and result.rejected is not None:
            drafted = result.batch.draft_lens
            self.budget.observe(drafted, accepted := drafted - result.rejected_on_host())
            self._state.settle(result.batch, accepted)
        self._unobserved = None

    def stats(self) -> dict[str, Any]:
        self._observe()
        return {
            "drafted": int(self.budget.drafted.sum()),
            "accepted": int(self.budget.accepted.sum()),
            "drafted_by_position": self.budget.drafted.tolist(),
            "accepted_by_position": self.budget.accepted.tolist(),
            **{
                f"draft_{key}": value for key, value in asdict(self.paths[0].counts if self.paths else Counts()).items()
            },
        }
