"""The gated delta rule and Mamba2, as two cases of one recurrence."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor

from runner_strategies.portable.scans import scan_in_one_line, scan_on_host, scan_side_by_side
from runner_strategies.recurrence import DeltaGates, GatedNorm, StateSlots, StateSpace

CHUNK = 128
CHUNK_WITH_CHANNEL_DECAYS = 32  # it holds a decay for each pair of tokens in each channel


def _unit_triangular_inverse(lower: Tensor) -> Tensor:
    """The inverse of `1 + lower`, from blocks that double in size. Not every device has a solver, and all multiply."""
    size = lower.shape[-1]
    inverse, indices = torch.eye(size, device=lower.device), torch.arange(size, device=lower.device).int()
    for level in range((size - 1).bit_length()):
        blocks = indices // 2**level
        joins_two_blocks = (blocks[:, None] == blocks + 1) & (blocks % 2 == 0)
        inverse = inverse - inverse @ (lower * joins_two_blocks) @ inverse
    return inverse


@frozen
class _Recurrence:
    """Each token's terms, as [T, heads, size] in float32. A state is [heads, value size, key size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor  # its size is 1 if a head's channels share it
    strength: Tensor | None  # None adds the value to the state. Otherwise the state's error is corrected by this share.

    def step(self, state: Tensor, tokens: Any) -> tuple[Tensor, Tensor]:
        state, written = state * self.log_decay[tokens, :, None].exp(), self.value[tokens, ..., None]
        if self.strength is not None:
            written = self.strength[tokens, ..., None] * (written - state @ self.key[tokens, ..., None])
        state = state + written * self.key[tokens, :, None]
        return state, (state @ self.query[tokens, ..., None])[..., 0]

    def chunk(self, state: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        """The same as a `step` for each of one request's tokens, in matrix products."""
        query, key, written = (term[tokens].transpose(0, 1) for term in (self.query, self.key, self.value))
        so_far = self.log_decay[tokens].cumsum(0).transpose(0, 1)
        between = (so_far[:, :, None] - so_far[:, None]).clamp(max=0).exp()  # from one token to a later one

        def with_earlier_keys(x: Tensor) -> Tensor:
            if between.shape[3] == 1:
                return (x @ key.mT * between[..., 0]).tril()
            return (x[:, :, None] * between * key[:, None]).sum(3).tril()

        if self.strength is not None:
            strength = self.strength[tokens].transpose(0, 1)
            errors = strength * (written - (key * so_far.exp()) @ state.mT)
            written = _unit_triangular_inverse(strength * with_earlier_keys(key)) @ errors
        result = (query * so_far.exp()) @ state.mT + with_earlier_keys(query) @ written
        return state * so_far[:, -1:].exp() + written.mT @ (key * between[:, -1]), result.transpose(0, 1)

    def run(self, out: Tensor, states: Tensor, slots: StateSlots, on_host: bool) -> None:
        if on_host:
            scan_on_host(out, self.step, states, slots)
        elif slots.is_chunked:
            self._run_in_chunks(out, states, slots)
        elif slots.query_starts.longest_run is None:
            scan_in_one_line(out, self.step, states, slots)
        else:
            scan_side_by_side(out, self.step, states, slots)

    def _run_in_chunks(self, out: Tensor, states: Tensor, slots: StateSlots) -> None:
        size = CHUNK if self.log_decay.shape[2] == 1 else CHUNK_WITH_CHANNEL_DECAYS
        carried = slots.read(states, slots.sources).float()
        for request, (start, end) in enumerate(pairwise(slots.query_starts.on_host())):
            for tokens in (slice(first, min(first + size, end)) for first in range(start, end, size)):
                carried[request], out[tokens] = self.chunk(carried[request], tokens)
        slots.write(states, slots.last_targets(), carried)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.float()[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def delta_rule(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    a: Tensor,
    b: Tensor,
    gates: DeltaGates,
    states: Tensor,
    slots: StateSlots,
    on_host: bool,
) -> None:
    query, key = (_unit_length(_for_each_head(part, b.shape[1])) for part in (query, key))
    log_decay, strength = gates.log_decay(a).reshape(*b.shape, -1), gates.strength(b)[..., None]
    recurrence = _Recurrence(query * query.shape[2] ** -0.5, key, value.float(), log_decay, strength)
    recurrence.run(out, states, slots, on_host)


def state_space(
    out: Tensor,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    space: StateSpace,
    states: Tensor,
    slots: StateSlots,
    on_host: bool,
) -> None:
    steps = space.steps(dt)[..., None]
    b, c = (_for_each_head(part, x.shape[1]) for part in (b, c))
    results = torch.empty_like(out, dtype=torch.float32)
    _Recurrence(c, b, steps * x, space.rate[:, None] * steps, None).run(results, states, slots, on_host)
    out.copy_(results + space.skip[:, None] * x)


def gated_normalize(out: Tensor, x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
    gate = gate.float().sigmoid() if norm.sigmoid else F.silu(gate.float())
    x = x * gate if norm.gate_first else x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.gain
    out.copy_(x if norm.gate_first else x * gate)
