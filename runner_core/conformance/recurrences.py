"""The checks of a backend's recurrent operations. Each gives the results and all the pages."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from runner_core.conformance.bench import PADDING, Bench
from runner_strategies import Convolution, DeltaGates, GatedNorm, Lengths, StateSlots, StateSpace, starts_of

SIZE, HEADS, BLOCKS = 128, 2, 9
DECODES = [(1, [1]), (3, [2, 3, 4])]  # each one's source and targets; the second verifies drafts
PREFILLS = [(-1, [*[-1] * 69, 5]), (6, [-1, -1, 8])]

Operation = Callable[[Bench, StateSlots], tuple[Tensor, Tensor]]


def _slots(bench: Bench, with_prefills: bool) -> StateSlots:
    requests = [*DECODES, *(PREFILLS if with_prefills else []), (-1, [])]
    lengths = np.array([len(targets) for _, targets in requests])
    sources = torch.tensor([source for source, _ in requests]).int()
    targets = torch.tensor([block for _, own in requests for block in own] + [-1] * PADDING).int()
    query_starts = Lengths(torch.tensor(starts_of(lengths)).int(), starts_of(lengths), int(lengths.max()))
    slots: StateSlots = bench.on_device(
        StateSlots(query_starts, sources, targets, range(len(DECODES), len(requests) - 1), may_be_fresh=False)
    )
    return slots


def _pages(bench: Bench, *shape: int) -> tuple[Tensor, Tensor]:
    """Pages that are longer than a state, as a model's are, and the states in them."""
    pages = bench.noise(BLOCKS, prod(shape) + 64)
    return pages, pages[:, 64:].unflatten(1, shape)


def _convolution(bench: Bench, slots: StateSlots) -> tuple[Tensor, Tensor]:
    conv, (pages, windows) = Convolution(bench.scores(4, 320), bench.scores(320)), _pages(bench, 3, 320)
    return bench.backend.causal_conv(bench.noise(len(slots.targets), 320), conv, windows, slots), pages


def _delta_rule(bench: Bench, slots: StateSlots, key_heads: int, decays: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    noise, (pages, states) = partial(bench.noise, len(slots.targets)), _pages(bench, HEADS, SIZE, SIZE)
    gates = DeltaGates(rate=-bench.scores(HEADS).exp(), bias=bench.scores(*decays) - 2)
    operands = noise(key_heads, SIZE), noise(key_heads, SIZE), noise(HEADS, SIZE, scale=4), noise(*decays), noise(HEADS)
    return 10 * bench.backend.delta_rule(*operands, gates, states, slots), pages


def _state_space(bench: Bench, slots: StateSlots) -> tuple[Tensor, Tensor]:
    noise, (pages, states) = partial(bench.noise, len(slots.targets)), _pages(bench, HEADS, 64, SIZE)
    space = StateSpace(rate=-bench.scores(HEADS).exp(), step_bias=bench.scores(HEADS) - 2, skip=bench.scores(HEADS))
    operands = noise(HEADS, 64), noise(HEADS), noise(1, SIZE), noise(1, SIZE)
    return bench.backend.state_space(*operands, space, states, slots), pages


def _in_both_forms(operation: Operation, bench: Bench) -> list[Tensor]:
    found = []
    for slots in _slots(bench, with_prefills=False), _slots(bench, with_prefills=True):
        result, pages = operation(bench, slots)
        found += [result[:-PADDING], pages]
    return found


def _gated_norms(bench: Bench) -> list[Tensor]:
    norms = [
        GatedNorm(gain=bench.scores(1, SIZE), eps=1e-6),
        GatedNorm(gain=bench.scores(1, SIZE), eps=1e-6, sigmoid=True),
        GatedNorm(gain=bench.scores(3, SIZE), eps=1e-5, gate_first=True),
    ]
    return [bench.backend.gated_normalize(bench.noise(5, 3, SIZE), bench.noise(5, 3, SIZE), norm) for norm in norms]


_OPERATIONS: dict[str, Operation] = {
    "the causal convolution": _convolution,
    "the gated delta rule (see the option chunked_delta_rule)": partial(_delta_rule, key_heads=1, decays=(HEADS,)),
    "Kimi's delta rule": partial(_delta_rule, key_heads=HEADS, decays=(HEADS, SIZE)),
    "Mamba2": _state_space,
}
RECURRENCES: dict[str, Callable[[Bench], list[Tensor]]] = {
    **{name: partial(_in_both_forms, operation) for name, operation in _OPERATIONS.items()},
    "gated norms": _gated_norms,
}
