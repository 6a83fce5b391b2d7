"""LoRA adapters, as layers and kernels see them. S is the number of slots, and R the highest rank."""

import torch
from attrs import define, frozen
from torch import Tensor

from runner_strategies.dispatch import KernelTable, operation
from runner_strategies.runtime import Runtime


@frozen(eq=False)
class LowRank:
    """One linear layer's adapters, each in a slot. A fused layer, such as `qkv_proj`, has P parts."""

    down: Tensor
    """[S, heads, P * R, inputs] Each part's A. An ordinary layer has one head."""
    up: Tensor
    """[S, heads, R, outputs] The parts' B, transposed, scaled and side by side."""
    ranks: Tensor
    """[S] in int32: the highest rank that a slot uses in this layer. Beyond it, both matrices are zero."""
    widths: tuple[int, ...]
    """[P] The outputs of each part."""
    starts: Tensor
    """[P] in int32, on the device: the first output of each part."""


def _add_low_rank(out: Tensor, x: Tensor, adapters: LowRank, slots: Tensor) -> None:
    """Every token goes through every slot, and keeps what its own gives. So the shapes are static."""
    down, up = adapters.down, adapters.up
    is_own = slots[:, None] == torch.arange(len(down), device=slots.device)
    reduced = torch.einsum("thi,shri->thsr", x.to(down.dtype), down).masked_fill(~is_own[:, None, :, None], 0)
    parts = zip(out.split(adapters.widths, 2), reduced.split(up.shape[2], 3), up.split(adapters.widths, 3), strict=True)
    for outputs, own_reduced, own_up in parts:
        outputs += torch.einsum("thsr,shro->tho", own_reduced, own_up)


class AdapterOperations(Runtime, KernelTable):
    """The part of a `Backend` that applies LoRA adapters."""

    @operation
    def add_low_rank(self, out: Tensor, x: Tensor, adapters: LowRank, slots: Tensor) -> None:
        """Adds `B A x` to [T, heads, outputs], for `x` of [T, heads, inputs].

        `slots`, int32 [T], has each token's adapter. A token with -1 is left as it is.
        """
        self.launch(_add_low_rank, out, x, adapters, slots)


@define(eq=False)
class LayerAdapters:
    """What a LoRA plugin leaves on one of vLLM's linear layers as `adapters`, for whoever computes that layer."""

    backend: AdapterOperations
    """The backend that applies them."""
    low_rank: LowRank
    """The matrices. Loading an adapter changes them in place."""
    slots: Tensor
    """[most tokens] in int32: the slot of each token of the present pass, or -1."""
    are_applied: bool = False
    """Whether any pass has called `add_to`. If none has, an adapter that changes this layer is refused."""

    def add_to(self, out: Tensor, x: Tensor, slots: Tensor | None = None, view: LowRank | None = None) -> Tensor:
        """Adds the adapters' term to the layer's result, in place, and returns that. Without a head axis, it has one.

        The rows are the pass's first tokens, unless `slots` are given. `view` is the same matrices in another form.
        """
        self.are_applied = True
        sums, inputs = (each if each.dim() == 3 else each[:, None] for each in (out, x))
        self.backend.add_low_rank(sums, inputs, view or self.low_rank, self.slots[: len(x)] if slots is None else slots)
        return out
