"""Ways to carry recurrent states over a batch's tokens, one token after another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner_strategies.recurrence import StateSlots

Step = Callable[[Tensor, Any], tuple[Tensor, Tensor]]  # states, and an index of a token for each -> states, results


def scan_on_host(out: Tensor, step: Step, states: Tensor, slots: StateSlots) -> None:
    """One request at a time. Padding tokens get zeros."""
    out.zero_()
    starts, targets = slots.query_starts.device.tolist(), slots.targets.tolist()
    for request, source in enumerate(slots.sources.tolist()):
        state = states[None, source].float() if source >= 0 else torch.zeros(1, *states.shape[1:])
        for token in range(starts[request], starts[request + 1]):
            state, out[token : token + 1] = step(state, slice(token, token + 1))
            if targets[token] >= 0:
                states[targets[token]] = state[0]


def scan_side_by_side(out: Tensor, step: Step, states: Tensor, slots: StateSlots) -> None:
    """With static shapes, for short queries. All requests take their first token at once, then their second."""
    tokens, targets = slots.by_request()
    state, results = slots.read(states, slots.sources).float(), []
    for index in range(slots.width):
        state, result = step(state, tokens[:, index])
        slots.write(states, targets[:, index], state)
        results.append(result)
    out.copy_(slots.packed(torch.stack(results, dim=1)))


def scan_in_one_line(out: Tensor, step: Step, states: Tensor, slots: StateSlots) -> None:
    """With static shapes, for queries of any length. One state passes over all tokens, and restarts with each query."""
    owners, state = slots.owners(), states.new_zeros(1, *states.shape[1:], dtype=torch.float32)
    is_first = torch.arange(len(out), device=out.device) == slots.query_starts.device[owners]
    sources = slots.sources[owners]
    for token in (slice(index, index + 1) for index in range(len(out))):
        state, out[token] = step(torch.where(is_first[token], slots.read(states, sources[token]), state), token)
        slots.write(states, slots.targets[token], state)
