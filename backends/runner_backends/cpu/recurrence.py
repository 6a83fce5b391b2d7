"""The cpu backend's kernels for recurrent layers."""

from math import inf

import torch
from torch import Tensor

from runner_backends import HostBackend
from runner_backends.cpu.library import Library
from runner_strategies import Backend, Convolution, DeltaGates, GatedNorm, StateSlots, StateSpace, kernel


def _has_dense_rows(x: Tensor) -> bool:
    return x.stride(-1) == 1 or x.shape[-1] == 1


def _dense(x: Tensor) -> Tensor:
    return x if _has_dense_rows(x) else x.contiguous()


def _fields(slots: StateSlots) -> tuple[Tensor, ...]:
    """The fields of `Slots` in slots.h."""
    return slots.query_starts.device, slots.sources, slots.targets


class RecurrentKernels(HostBackend):
    """The convolution, the delta rule, Mamba2 and their gated norm."""

    library: Library
    batch_invariant: bool
    longest_stepwise = 24
    """A query goes token by token if it has at most this many tokens for each target. A longer one goes in chunks."""

    @kernel(Backend.causal_conv)
    def _causal_conv(self, x: Tensor, conv: Convolution, windows: Tensor, slots: StateSlots) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        filters = _dense(conv.weight), None if conv.bias is None else _dense(conv.bias)
        self.library.launch("convolve", out, _dense(x), *filters, windows[..., None], *_fields(slots), conv.silu)
        return out

    @kernel(Backend.delta_rule, when=lambda states: states.stride(-1) == 1)
    def _delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        a: Tensor,
        b: Tensor,
        gates: DeltaGates,
        states: Tensor,
        slots: StateSlots,
    ) -> Tensor:
        out = self.empty(*value.shape, dtype=value.dtype)
        a, bias = (a[..., None], gates.bias[:, None]) if a.dim() == 2 else (a, gates.bias)
        operands = *map(_dense, (query, key, value, a)), b[..., None], gates.rate, _dense(bias), None
        numbers = float(gates.beta_scale), 0.0, inf, self.longest_stepwise, self.batch_invariant
        self.library.launch("recur", out, *operands, states, *_fields(slots), *numbers)
        return out

    @kernel(Backend.state_space, when=lambda states: states.stride(-1) == 1)
    def _state_space(
        self, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, space: StateSpace, states: Tensor, slots: StateSlots
    ) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        operands = *map(_dense, (c, b, x)), dt[..., None], None, space.rate, space.step_bias[:, None], space.skip
        numbers = 1.0, *map(float, space.step_range), self.longest_stepwise, self.batch_invariant
        self.library.launch("recur", out, *operands, states, *_fields(slots), *numbers)
        return out

    @kernel(Backend.gated_normalize)
    def _gated_normalize(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        how = float(norm.eps), norm.sigmoid, norm.gate_first
        self.library.launch("gated_normalize", out, _dense(x), _dense(gate), _dense(norm.gain), *how)
        return out

    @kernel(Backend.take_columns, when=lambda x, columns: x.dtype in Backend.dtypes and columns.dtype == torch.int32)
    def _take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        out = self.empty(len(x), len(columns), dtype=x.dtype)
        self.library.launch("take_columns", out, _dense(x), _dense(columns))
        return out
