"""Recurrent layers, one token after another."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_strategies.recurrence import Convolution, DeltaGates, GatedNorm, StateSlots, StateSpace

Step = Callable[[Tensor, slice], tuple[Tensor, Tensor]]  # states and their tokens -> the next states, and the results


def _scan(out: Tensor, step: Step, states: Tensor, slots: StateSlots) -> None:
    out.zero_()
    starts, targets = slots.query_starts.device.tolist(), slots.targets.tolist()
    for request, source in enumerate(slots.sources.tolist()):
        state = states[None, source].float() if source >= 0 else torch.zeros(1, *states.shape[1:])
        for token in range(starts[request], starts[request + 1]):
            state, out[token : token + 1] = step(state, slice(token, token + 1))
            if targets[token] >= 0:
                states[targets[token]] = state[0]


def causal_conv(out: Tensor, x: Tensor, conv: Convolution, windows: Tensor, slots: StateSlots) -> None:
    def step(window: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        window = torch.cat([window, x[tokens, None].float()], dim=1)
        result = (window * conv.weight).sum(1) + (0 if conv.bias is None else conv.bias)
        return window[:, 1:], F.silu(result) if conv.silu else result

    _scan(out, step, windows, slots)


def _unit_length(x: Tensor, heads: int) -> Tensor:
    x = x.float().repeat_interleave(heads // x.shape[1], dim=1)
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
) -> None:
    tokens, heads = b.shape
    query, key = _unit_length(query, heads) * query.shape[2] ** -0.5, _unit_length(key, heads)
    decay = (gates.rate[:, None] * F.softplus(a.float() + gates.bias).view(tokens, heads, -1)).exp()
    strength = gates.beta_scale * b.float().sigmoid()

    def step(state: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        state = state * decay[tokens, :, None]
        error = value[tokens, ..., None] - state @ key[tokens, ..., None]
        state = state + strength[tokens, :, None, None] * error * key[tokens, :, None]
        return state, (state @ query[tokens, ..., None])[..., 0]

    _scan(out, step, states, slots)


def state_space(
    out: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, space: StateSpace, states: Tensor, slots: StateSlots
) -> None:
    b, c = (part.float().repeat_interleave(x.shape[1] // part.shape[1], dim=1) for part in (b, c))
    steps = F.softplus(dt.float() + space.step_bias).clamp(*space.step_range)
    decay, written = (space.rate * steps).exp(), steps[..., None] * x

    def step(state: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        state = state * decay[tokens, :, None, None] + written[tokens, ..., None] * b[tokens, :, None]
        return state, (state @ c[tokens, ..., None])[..., 0] + space.skip[:, None] * x[tokens]

    _scan(out, step, states, slots)


def gated_normalize(out: Tensor, x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
    gate = gate.float().sigmoid() if norm.sigmoid else F.silu(gate.float())
    x = x * gate if norm.gate_first else x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.gain
    out.copy_(x if norm.gate_first else x * gate)
