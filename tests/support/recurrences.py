"""Seeded calls of the recurrent operations, with states that lie in pages as vLLM's do."""

import random

import attrs
import numpy as np
import torch
from hypothesis import strategies as st

from runner_strategies import Convolution, DeltaGates, GatedNorm, Lengths, StateSlots, StateSpace

KINDS = ["conv", "delta", "kimi", "mamba"]
OPERATIONS = {"conv": "causal_conv", "delta": "delta_rule", "kimi": "delta_rule", "mamba": "state_space"}


@attrs.frozen
class Case:
    """One call. The decoding requests come first, and keep a state after each token."""

    kind: str
    decodes: tuple[int, ...] = ()
    prefills: tuple[int, ...] = ()
    key_heads: int = 2
    group: int = 2
    key_size: int = 16
    value_size: int = 8
    width: int = 4
    dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    padding: int = 0
    snapshots: int = 0  # how many of a prefill's other tokens have a target
    form: str = "eager"  # or as in a "decode graph", or in a "graph" that may replay prefill
    dense_time: bool = False
    page_padding: int = 24
    decay: float = 1.0
    plain: bool = False  # the options that the vendors' kernels lack are off
    seed: int = 0

    @property
    def tokens(self):
        return sum(self.decodes) + sum(self.prefills)

    def slots(self):
        """Returns the slots and the number of blocks."""
        draw, lengths = random.Random(self.seed), [*self.decodes, *self.prefills]
        blocks = 2 + sum(self.decodes) + len(lengths) + len(self.prefills) * (1 + self.snapshots)
        free = draw.sample(range(1, blocks), blocks - 1)
        sources, targets = [], []
        for request, length in enumerate(lengths):
            decodes = request < len(self.decodes)
            kept = {length - 1, *draw.choices(range(length), k=self.snapshots)}
            own = [free.pop() if decodes or token in kept else -1 for token in range(length)]
            choices = [free.pop(), draw.choice([block for block in own if block > 0]), *([] if decodes else [-1])]
            sources.append(draw.choice(choices))
            targets += own
        empty = min(self.padding, 2)
        starts = np.cumsum([0, *lengths, *[0] * empty])
        sources, targets = torch.tensor(sources + [-1] * empty).int(), torch.tensor(targets + [-1] * self.padding).int()
        longest, prefills = None if self.form == "graph" else max(lengths), range(0)
        if self.form == "eager" and not self.snapshots:
            prefills = range(len(self.decodes), len(lengths))
        query_starts = Lengths(torch.tensor(starts).int(), starts if self.form == "eager" else None, longest)
        may_be_fresh = bool(self.prefills) and not prefills
        return StateSlots(query_starts, sources, targets, prefills, may_be_fresh), blocks

    def arguments(self):
        """Returns the operation's arguments, and all the pages. A page is NaN, apart from a source's state."""
        generator, (slots, blocks) = torch.Generator().manual_seed(self.seed), self.slots()
        heads, keys = self.key_heads * self.group, (self.key_heads, self.key_size)

        def noise(*shape):
            return torch.randn(shape, generator=generator)

        def slices(*shapes):
            sizes = [int(np.prod(shape)) for shape in shapes]
            row = noise(len(slots.targets), sum(sizes) + 8).to(self.dtype)[:, :-8]
            return [part.unflatten(1, shape) for part, shape in zip(row.split(sizes, 1), shapes, strict=True)]

        rate, shape = -self.decay * noise(heads).exp(), (heads, self.value_size, self.key_size)
        if self.kind == "conv":
            channels, kept = heads * self.value_size, self.width - 1
            weight, bias = (noise(*size).to(self.dtype).float() for size in ((self.width, channels), (channels,)))
            operands = *slices((channels,)), Convolution(weight, bias if self.seed % 2 else None, self.seed % 3 != 2)
            shape = (channels, kept + 2) if self.dense_time else (kept + 2, channels)
        elif self.kind == "mamba":
            steps = (0.0, float("inf")) if self.plain or self.seed % 2 else (0.2, 1.5)
            space = StateSpace(rate=rate, step_bias=noise(heads), skip=noise(heads), step_range=steps)
            operands = *slices((heads, self.value_size), (heads,), keys, keys), space
        else:
            a = (heads, self.key_size) if self.kind == "kimi" else (heads,)
            gates = DeltaGates(rate=rate, bias=noise(*a), beta_scale=1.0 if self.plain or self.seed % 2 else 2.0)
            operands = *slices(keys, keys, (heads, self.value_size), a, (heads,)), gates
        size = int(np.prod(shape))
        pages = torch.full((blocks, size + self.page_padding), torch.nan, dtype=self.state_dtype)
        states = pages[:, :size].unflatten(1, shape)
        if self.kind == "conv":
            states = (states.mT if self.dense_time else states)[:, :kept]
        for source in slots.sources[slots.sources >= 0]:
            states[source] = noise(*states.shape[1:]).to(self.dtype)
        return (*operands, states, slots), pages

    def run(self, backend, in_graph=False):
        """Returns the result and the pages."""
        arguments, pages = self.arguments()
        operation = getattr(backend, OPERATIONS[self.kind])
        if not in_graph:
            return operation(*arguments), pages
        with backend.graph_pool().record() as graph:
            result = operation(*arguments)
        graph.replay()
        return result, pages


def assert_same(case, actual, expected, tolerance=None):
    """Compares results and pages. NaN must be where it was, so no other block has been written."""
    (result, pages), (wanted, wanted_pages) = actual, expected
    assert result.dtype == wanted.dtype
    assert result.shape == wanted.shape
    assert result.isfinite().all()
    for ours, theirs in ((result[: case.tokens], wanted[: case.tokens]), (pages, wanted_pages)):
        step = tolerance or max(torch.finfo(ours.dtype).eps, 5e-5)
        largest = max(float(theirs.nan_to_num().abs().max()), 1e-3)
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=step * largest, equal_nan=True)


@st.composite
def cases(draw, kind, longest=100, sizes=(1, 5, 16, 24, 32, 40, 64), **fixed):
    form = fixed.pop("form", None) or draw(st.sampled_from(["eager", "eager", "decode graph", "graph"]))
    decodes = draw(st.lists(st.integers(1, 5), min_size=form == "decode graph", max_size=3))
    prefills = (
        [] if form == "decode graph" else draw(st.lists(st.integers(1, longest), min_size=not decodes, max_size=3))
    )
    dtype = fixed.pop("dtype", None) or draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    choices = {
        "key_heads": [1, 2, 3],
        "group": [1, 2, 5],
        "key_size": sizes,
        "value_size": sizes,
        "width": [4, 2, 3, 5],
        "state_dtype": [torch.float32, dtype],
        "padding": [0, 1, 7],
        "snapshots": [0, 0, 1, 3],
        "dense_time": [False, True],
        "page_padding": [24, 0, 3],
        "decay": [1.0, 0.01, 60.0],
        "seed": range(1000),
    }
    drawn = {name: draw(st.sampled_from(values)) for name, values in choices.items() if name not in fixed}
    return Case(kind, tuple(decodes), tuple(prefills), form=form, dtype=dtype, **drawn, **fixed)


def norm_arguments(tokens, groups, size, dtype, shared=False, **how):
    generator = torch.Generator().manual_seed(tokens + size)
    x, gate, _ = torch.randn(tokens, 3, groups, size, generator=generator).to(dtype).unbind(1)
    gain = torch.randn(1 if shared else groups, size, generator=generator).to(dtype).float()
    return x, gate, GatedNorm(gain=gain, eps=1e-2, **how)
