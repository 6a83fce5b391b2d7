"""A runner on the toy model, with the plugin or backend that is being checked in its place."""

from typing import Any

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_core import registry
from runner_core.conformance import oracle
from runner_core.conformance.cases import MAX_LEN, MAX_REQUESTS, Case
from runner_core.conformance.toy import ToyModel
from runner_core.conformance.weights import LARGE, SMALL, Checkpoint, Sizes, checkpoint
from runner_core.model_path import CacheGroup
from runner_core.profile.schema import GraphOptions, Profile, Strategies
from runner_core.runner import Runner
from runner_core.selection import Selection, choose_backend
from runner_strategies import Drafts, EngineTraits, Group, Layout, Proposer, Ranks, Speculation, Verified, hookimpl

DRAFTER_FALLS_SHORT = 16  # of the target's context
SCRIPTED = "scripted_drafts"


class Scripted(Proposer):
    """Asks the oracle, and spoils a different draft at each position, so that every count is accepted."""

    model: Checkpoint

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts:
        drafts = np.zeros((len(verified.following.rows), count), dtype=np.int64)
        for row, history in zip(drafts, verified.histories(), strict=True):
            tokens = history.tolist()
            for index in range(min(count, len(history) % (count + 1), MAX_LEN - len(history))):
                tokens.append(int(oracle.logprobs(self.model, tuple(tokens))[-1].argmax()))
                row[index] = tokens[-1]
        return Drafts(self.backend.upload(drafts))


@frozen
class Subject:
    name: str
    kind: Any  # its class
    profile: Profile  # the user's, for the backend and each plugin's options

    @property
    def sizes(self) -> Sizes:
        backend = self.kind if self.kind.role == "backend" else registry.load(choose_backend(self.profile)[0])
        return SMALL if SMALL.dtype in backend.dtypes and backend.block_size is None else LARGE

    def axes(self, case: Case) -> list[str]:
        """Decode-context ranks differ in their tokens, or else in their heads, which needs a single KV head."""
        axis = getattr(self.kind, "axis", None)
        return [] if axis is None else [axis] if case.family == "mla" else sorted({axis, "prefill_context"})


def _profile(subject: Subject, case: Case) -> Profile:
    role, name = subject.kind.role, subject.name
    named: dict[str, Any] = {"proposer": case.proposer, "graph_update": case.update}
    if role in ("attention", "context_parallel"):
        named[role] = (name, "pcp") if len(subject.axes(case)) > 1 else (name,)
    elif role == "classify":
        named[role] = tuple(dict.fromkeys([name, "decode"]))
    options: dict[Any, dict[str, Any]] = {"mla": {"workspace_tokens": 1}} | subject.profile.plugins
    if case.proposer:
        options[case.proposer] = options.get(case.proposer, {}) | {"tokens": case.drafts, "adaptive": case.adaptive}
    graph = GraphOptions(mode=case.graphs, sizes=(2, MAX_REQUESTS), token_sizes=(16,))
    return evolve(subject.profile, strategies=Strategies(**named), graph=graph, plugins=options)


class Rig:
    def __init__(self, subject: Subject, case: Case, group: Group, max_len: int = 0, *, checked: bool = False) -> None:
        sizes = subject.sizes
        max_len = max_len or MAX_LEN + sizes.lead
        classes, profile = {SCRIPTED: Scripted, subject.name: subject.kind}, _profile(subject, case)
        self.checkpoint = checkpoint("target", case.family, sizes, 2, max_len)
        speculation, small, drafter_kind = None, None, None
        if name := case.proposer:
            kind = classes.get(name) or registry.load(name, "proposer")
            if drafter_kind := kind.drafter_kind:
                small = checkpoint("drafter", case.family, sizes, 1, max_len - DRAFTER_FALLS_SHORT)
            settings = kind.with_defaults(kind.vllm_settings(registry.options_for(name, profile, kind)))
            speculation = Speculation(
                method=name, tokens=case.drafts, model=small.traits if small else None, settings=settings
            )
        engine = EngineTraits(
            model=self.checkpoint.traits,
            max_requests=MAX_REQUESTS,
            max_tokens=case.chunk,
            max_model_len=max_len,
            block_size=sizes.block_size,
            speculation=speculation,
            layout=Layout(**dict.fromkeys(subject.axes(case), group.size)),
        )
        self.selection = selection = Selection(profile, engine, classes=classes)
        selection.join(Ranks(**dict.fromkeys(subject.axes(case), group)))
        if isinstance(selection.proposer, Scripted):
            selection.proposer.model = self.checkpoint
        self.target = ToyModel(self.checkpoint, selection, selection.attention, is_head=False)
        draft = None
        if small and selection.draft_attention:
            draft = ToyModel(small, selection, selection.draft_attention, is_head=drafter_kind == "head")
        self.runner = Runner(selection, self.target, draft, overlapped=case.overlapped)

        shares = engine.layout.decode_context
        self.block_size = sizes.block_size * shares
        self.blocks = 1 + 2 * len(case.requests) * -(-max_len // self.block_size)
        self.pages = {
            name: self._spoilt(self.blocks, heads, sizes.block_size, size)
            for model in filter(None, [self.target, draft])
            for name, (heads, size) in model.entries.items()
        }
        for path in self.runner.paths:
            path.check_ranges_every = int(checked)
        self.runner.bind([CacheGroup(self.block_size, self.pages, case.interleave if shares > 1 else None)])
        for path in self.runner.paths:
            path.padding_pass()
        self.runner.warm_up()
        self._spoilers = []
        for pool in (path.pool for path in self.runner.paths if path.pool and path.pool.size):
            with pool.record() as spoiler:  # graphs have given their memory back, so this takes all of it
                self._spoilt(pool.size // sizes.dtype.itemsize)
            self._spoilers.append(spoiler)

    def _spoilt(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.checkpoint.sizes.dtype, device=self.selection.backend.device).fill_(
            torch.nan
        )

    def spoil(self, blocks: list[int]) -> None:
        """Fills these blocks and the graphs' memory with NaN, which spreads if anything reads it."""
        for pages in self.pages.values():
            pages[blocks] = torch.nan
        for spoiler in self._spoilers:
            spoiler.replay()
