"""A runner on the toy model, with the plugin or backend that is being checked in its place."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_core import registry
from runner_core.blame import blamed
from runner_core.conformance import oracle
from runner_core.conformance.bench import USUAL_BLOCK_SIZE
from runner_core.conformance.cases import MAX_LEN, MAX_REQUESTS, RECURRENT, Case
from runner_core.conformance.toy import ToyModel
from runner_core.conformance.weights import LARGE, SMALL, Checkpoint, Sizes, checkpoint
from runner_core.model_caches import CacheGroup
from runner_core.packing import Packer
from runner_core.profile.reading import load_profile
from runner_core.profile.schema import GraphOptions, Profile, Strategies
from runner_core.runner import Runner
from runner_core.selection import RECURRENT_LAYERS, Selection, choose_backend
from runner_core.versions import import_bridge
from runner_strategies import (
    Backend,
    Drafts,
    EngineTraits,
    Group,
    HeadSite,
    Layout,
    Proposer,
    Ranks,
    Refusal,
    Speculation,
    Verified,
    hookimpl,
)

DRAFTER_FALLS_SHORT = 16  # tokens by which the drafter's context is shorter than the target's
SCRIPTED = "scripted_drafts"
# A vendor's kernel may read a whole block, and give its unused slots no weight. A served cache holds no NaN there.
FINITE_POISON = 1000.0


class Scripted(Proposer):
    """Drafts the oracle's tokens up to a point that varies, so that every number of accepted drafts occurs."""

    logprobs: Callable[[Sequence[int]], Tensor]

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts:
        drafts = np.zeros((len(verified.following.rows), count), dtype=np.int64)
        for row, history in zip(drafts, verified.histories(), strict=True):
            tokens = history.tolist()
            for index in range(min(count, len(history) % (count + 1), MAX_LEN - len(history))):
                tokens.append(int(self.logprobs(tokens)[-1].argmax()))
                row[index] = tokens[-1]
        return Drafts(self.backend.upload(drafts))


def served_type(backend: Backend | type[Backend]) -> torch.dtype:
    """The type in which a real model would run."""
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in backend.dtypes), backend.dtypes[0])


def add_adapter_kernels(name: str, backend: Backend) -> None:
    """Gives the backend what its `vllm_adapter` adds when a model loads. That imports vLLM."""
    if register := import_bridge("adapters").adapter_function(name, backend, "register"):
        register(config=None, backend=backend)


@frozen
class Subject:
    """The plugin or backend that is being checked."""

    name: str
    kind: Any  # its class
    profile: Profile  # the user's, for the backend and each plugin's options
    as_served: bool = False  # whether to use 16 bits and real widths, without which vendors' kernels decline
    with_adapter: bool = False  # whether the backend gets the kernels of its vllm_adapter

    @property
    def sizes(self) -> Sizes:
        backend = self.kind if self.kind.role == "backend" else registry.load(choose_backend(self.profile)[0])
        large = evolve(LARGE, dtype=served_type(backend))
        if self.as_served:
            return evolve(large, block_size=backend.block_size or USUAL_BLOCK_SIZE)
        sizes = SMALL if SMALL.dtype in backend.dtypes and (backend.block_size or 0) < MAX_LEN else large
        return evolve(sizes, block_size=backend.block_size or sizes.block_size)

    def axes(self, case: Case) -> list[str]:
        """The axes that the two ranks are on. Decode context alone needs one KV head, so other families add `pcp`."""
        axis = getattr(self.kind, "axis", None)
        if axis is None:
            return []
        return [axis] if case.family == "mla" else sorted({axis, "prefill_context"})


def _profile(subject: Subject, case: Case, toy_options: dict[str, Any]) -> Profile:
    role, name = subject.kind.role, subject.name
    named: dict[str, Any] = {"proposer": case.proposer, "graph_update": case.update}
    if hasattr(subject.kind, "claim_layers"):  # our plugins take the other layers
        named[role] = tuple(dict.fromkeys([name, *(load_profile("default").strategies.attention or ())]))
    elif role == "feature":
        named["features"] = (name,)
    elif role == "attention" and case.family in RECURRENT:
        named[role] = name, "gqa"
    elif role in ("attention", "context_parallel"):
        named[role] = (name, "pcp") if len(subject.axes(case)) > 1 else (name,)
    elif role == "classify":
        named[role] = tuple(dict.fromkeys([name, "decode"]))
    options: dict[Any, dict[str, Any]] = {"mla": {"workspace_tokens": 1}} | subject.profile.plugins
    options[name] = options.get(name, {}) | toy_options
    if case.proposer:
        options[case.proposer] = options.get(case.proposer, {}) | {"tokens": case.drafts, "adaptive": case.adaptive}
    graph = GraphOptions(mode=case.graphs, sizes=(2, MAX_REQUESTS), token_sizes=(16,))
    return evolve(subject.profile, strategies=Strategies(**named), graph=graph, plugins=options)


def _as_block_head(head: Checkpoint) -> Checkpoint:
    [block] = head.blocks
    assert isinstance(block.site, HeadSite)
    site = evolve(block.site, scoring=evolve(block.site.scoring, causal=False), given_context=True)
    traits = evolve(head.traits, config={**head.traits.config, "mask_token_id": 0})
    return evolve(head, blocks=(evolve(block, site=site),), traits=traits)


class Rig:
    """A runner that is ready for one case."""

    def __init__(self, subject: Subject, case: Case, group: Group, max_len: int = 0, *, checked: bool = False) -> None:
        sizes = subject.sizes
        max_len = max_len or MAX_LEN + sizes.lead
        self.checkpoint = checkpoint("target", case.family, sizes, 2, max_len)
        self._folder = TemporaryDirectory()  # removed with this object
        toy = blamed(
            subject.name, "toy_options", subject.kind.toy_options, self.checkpoint.traits, Path(self._folder.name)
        )
        classes, profile = {SCRIPTED: Scripted, subject.name: subject.kind}, _profile(subject, case, toy)
        speculation, small, drafter_kind = None, None, None
        if name := case.proposer:
            kind = classes.get(name) or registry.load(name, "proposer")
            if drafter_kind := kind.drafter_kind:
                family = "gqa" if case.family in RECURRENT or drafter_kind == "block_head" else case.family
                small = checkpoint("drafter", family, sizes, 1, max_len - DRAFTER_FALLS_SHORT)
                small = _as_block_head(small) if drafter_kind == "block_head" else small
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
            features=(RECURRENT_LAYERS,) if case.family in RECURRENT else (),
        )
        self.selection = selection = Selection(profile, engine, classes=classes)
        if subject.with_adapter:
            add_adapter_kernels(selection.backend_name, selection.backend)
        selection.join(Ranks(**dict.fromkeys(subject.axes(case), group)))
        if isinstance(selection.proposer, Scripted):
            selection.proposer.logprobs = self.logprobs
        if subject.kind.role == "attention" and subject.name not in selection.attention.names:
            raise Refusal(f"none of strategies.attention gives '{subject.name}' a layer")
        self.target = ToyModel(self.checkpoint, selection, selection.attention, is_head=False)
        draft, passes = None, []
        if small and selection.draft_attention and selection.proposer:
            draft = ToyModel(small, selection, selection.draft_attention, is_head=drafter_kind != "model")
            passes = draft.as_block_head(selection.proposer.block_width) if drafter_kind == "block_head" else [draft]
        selection.hooks.load_weights(Packer(selection.backend, selection.packing).prepare)
        self.runner = Runner(selection, self.target, passes, overlapped=case.overlapped)

        shares = engine.layout.decode_context
        self.block_size = sizes.block_size * shares
        self.blocks = 1 + 2 * len(case.requests) * -(-max_len // self.block_size)
        if self.target.states:  # a state for each column, and one for each draft
            self.blocks = 2 * self.blocks + MAX_REQUESTS * 2 * case.drafts
        self._unused = FINITE_POISON if subject.as_served else torch.nan
        self.pages = {
            name: self._full(self._unused, self.blocks, heads, sizes.block_size, size)
            for model in filter(None, [self.target, draft])
            for name, (heads, size) in model.entries.items()
        }
        for caches in self.runner.caches:
            caches.check_ranges_every = int(checked)
        groups = [CacheGroup(self.block_size, dict(self.pages), case.interleave if shares > 1 else None)]
        if self.target.states:
            states = {name: self._full(self._unused, self.blocks, 1, 1, n) for name, n in self.target.states.items()}
            groups.append(CacheGroup(self.block_size, states, holds_states=True))
            self.pages |= states
        self.runner.bind(groups)
        for path in self.runner.paths:
            path.padding_pass()
        self.runner.warm_up()
        self._poison_graphs = []
        for pool in (path.pool for path in self.runner.paths if path.pool and path.pool.size):
            with pool.record() as graph:  # graphs have given their memory back, so this takes all of it
                self._full(torch.nan, pool.size // sizes.dtype.itemsize)
            self._poison_graphs.append(graph)

    def logprobs(self, tokens: Sequence[int]) -> Tensor:
        """The oracle's, for the token after each of these."""
        return oracle.logprobs(self.checkpoint, tuple(tokens), self.target.references)

    def _full(self, value: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.checkpoint.sizes.dtype, device=self.selection.backend.device).fill_(value)

    def poison(self, blocks: list[int]) -> None:
        """Fills these blocks and the graphs' memory with values that spoil the result if anything uses them."""
        for pages in self.pages.values():
            pages[blocks] = self._unused
        for graph in self._poison_graphs:
            graph.replay()
