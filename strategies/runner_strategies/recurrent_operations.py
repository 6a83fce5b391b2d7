"""The operations of recurrent layers. Each body here is the portable default, which runs if no kernel accepts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_strategies.dispatch import KernelTable, operation
from runner_strategies.portable import convolution, recurrence
from runner_strategies.recurrence import Convolution, DeltaGates, GatedNorm, StateSlots, StateSpace
from runner_strategies.runtime import Runtime


def _in_parts(run: Callable[[slice, StateSlots], Tensor], slots: StateSlots) -> Tensor:
    out = torch.cat([run(*part) for part in slots.parts()])
    return F.pad(out, (0, 0, 0, 0, 0, len(slots.targets) - len(out)))


class RecurrentOperations(Runtime, KernelTable):
    """The part of a `Backend` that computes recurrent layers.

    A token's operands may be slices of one wider row. States have the model's type or float32, and their blocks may lie
    far apart. A state is carried in float32 within a query. Padding tokens get finite values.

    An accelerator's kernel for a recurrence may take only slots that are `is_stepwise`, or only those that are
    `is_chunked`. The default divides any others into such parts, and offers each to the kernels.
    """

    def _needs_parts(self, slots: StateSlots) -> bool:
        return not (self.reads_on_host or slots.is_stepwise or slots.is_chunked)

    @operation
    def causal_conv(self, x: Tensor, conv: Convolution, windows: Tensor, slots: StateSlots) -> Tensor:
        """The convolution of [T, channels] over each request's tokens.

        A block of `windows`, [blocks, width - 1, channels], holds the latest inputs, oldest first. Either of its last
        two dimensions may be the dense one.
        """
        out = self.empty(*x.shape, dtype=x.dtype)
        self.launch(convolution.by_token if self.reads_on_host else convolution.at_once, out, x, conv, windows, slots)
        return out

    @operation
    def delta_rule(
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
        """The gated delta rule. The result has the shape of `value`, [T, value heads, value size].

        `query` and `key` are [T, key heads, key size], and neighbouring value heads share one. Both are divided by
        `sqrt(sum of squares + 1e-6)`, and the query by `sqrt(key size)` too. `b` is [T, value heads]. So is `a`, or it
        is [T, value heads, key size] for a decay in each channel, as in Kimi's variant. `states` is
        [blocks, value heads, value size, key size]. For each token and head:

            state *= decay
            state += outer(strength * (value - state @ key), key)
            result = state @ query
        """
        if self._needs_parts(slots):
            return _in_parts(
                lambda t, part: self.delta_rule(query[t], key[t], value[t], a[t], b[t], gates, states, part), slots
            )
        out = self.empty(*value.shape, dtype=value.dtype)
        self.launch(recurrence.delta_rule, out, query, key, value, a, b, gates, states, slots, self.reads_on_host)
        return out

    @operation
    def state_space(
        self, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, space: StateSpace, states: Tensor, slots: StateSlots
    ) -> Tensor:
        """Mamba2's recurrence. The result has the shape of `x`, [T, heads, head size].

        `dt` is [T, heads]. `b` and `c` are [T, groups, state size], and neighbouring heads share a group. `states` is
        [blocks, heads, head size, state size]. For each token and head:

            state = decay * state + outer(step * x, b)
            result = state @ c + skip * x
        """
        if self._needs_parts(slots):
            return _in_parts(lambda t, part: self.state_space(x[t], dt[t], b[t], c[t], space, states, part), slots)
        out = self.empty(*x.shape, dtype=x.dtype)
        self.launch(recurrence.state_space, out, x, dt, b, c, space, states, slots, self.reads_on_host)
        return out

    @operation
    def gated_normalize(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        """The gated norm of [T, groups, size]. `gate` has the same shape."""
        out = self.empty(*x.shape, dtype=x.dtype)
        self.launch(recurrence.gated_normalize, out, x, gate, norm)
        return out

    @operation
    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """`x[:, columns]` of [T, width], for int32 columns. It sorts a projection whose parts are interleaved."""
        return x.index_select(1, columns)
