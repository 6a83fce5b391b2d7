"""The reference backend's operations on native kernels."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from attrs import field, frozen, validators
from torch import Tensor

from runner_backends.cpu.library import Instructions, Library
from runner_backends.reference.backend import ReferenceBackend
from runner_graph import HostGraphPool
from runner_graph.arena import Arena
from runner_graph.host import recording
from runner_graph.pages import LARGEST_REUSED, prefer_huge_pages, release_freed_memory, reuse_freed_memory
from runner_strategies import Activation, AnyWeight, GraphPool, PackedWeight, Packing, Weight

LARGE = 1 << 20  # bytes
NEED_PACKED_WEIGHTS = {"linear", "experts"}  # their native forms are launched below, under other names

Sorting = tuple[Tensor | None, Tensor | None]  # the experts' output rows in order, and where each expert's begin
UNSORTED = None, None


@frozen
class CpuOptions:
    threads: int = field(default=0, validator=[validators.ge(0), validators.le(1024)])  # 0: as many as torch uses
    instructions: Instructions = "auto"


class CpuBackend(ReferenceBackend):
    """C kernels on packed weights, with graphs that replay in one native call."""

    Options = CpuOptions
    default_packing: Packing = "always"
    cheap_padding = True
    shares_host_memory = True

    def __init__(self, options: CpuOptions) -> None:
        super().__init__(options)
        self.library = Library(options.instructions, options.threads or torch.get_num_threads())
        self._weights, self._logits = Arena(), Arena()

    def share_machine(self, ranks: int) -> None:
        super().share_machine(ranks)
        reuse_freed_memory()
        self.library.threads = self.options.threads or torch.get_num_threads()

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        tensor = super().empty(*shape, dtype=dtype)
        if tensor.nbytes >= LARGEST_REUSED:
            prefer_huge_pages(tensor)
        return tensor

    def empty_logits(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Their size changes from step to step, and in malloc's heap each would leave a hole too small for the next."""
        if recording() or not LARGE <= prod(shape) * dtype.itemsize < LARGEST_REUSED:
            return self.empty(*shape, dtype=dtype)
        return self._logits.empty_like(torch.empty(shape, dtype=dtype, device="meta"))

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        if kernel.__name__ in NEED_PACKED_WEIGHTS:
            super().run(kernel, *arguments)
        else:
            self.library.launch(kernel.__name__, *arguments)

    def graph_pool(self) -> GraphPool:
        return HostGraphPool(self.library.link)

    def pack(self, weight: Weight) -> AnyWeight:
        if weight.values.nbytes >= LARGE:  # the originals of those before it, or each would be held twice
            release_freed_memory()
        return self.library.layout.pack(weight, self._weights)

    def _multiply_packed(
        self,
        out: Tensor,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        gate: Activation | None = None,
        sorting: Sorting = UNSORTED,
    ) -> None:
        if x.shape[-1] != weight.inputs:
            raise ValueError(f"a weight with {weight.inputs} inputs was given rows of {x.shape[-1]}")
        how = bias, -1 if gate is None else gate, *sorting, out.shape[0] // max(x.shape[0], 1)
        self.library.launch("packed_linear", out, x, weight.values, weight.scales, weight.span, *how)

    def multiply(self, out: Tensor, x: Tensor, weight: AnyWeight, bias: Tensor | None) -> None:
        if isinstance(weight, PackedWeight):
            self._multiply_packed(out, x, weight, bias)
        else:
            super().multiply(out, x, weight, bias)

    def _gated(
        self, rows: int, x: Tensor, weight: PackedWeight, bias: Tensor | None, gate: Activation, sorting: Sorting
    ) -> Tensor:
        """[rows, 1, half of the outputs]. The kernel can gate only if both halves are whole panels."""
        fused = weight.outputs % (2 * self.library.layout.panel) == 0
        out = self.empty(rows, 1, weight.outputs // (1 + fused), dtype=x.dtype)
        self._multiply_packed(out, x[:, None], weight, bias, gate if fused else None, sorting)
        return out if fused else self.activate(out, gate, gated=True)

    def gated_linear(self, x: Tensor, weight: AnyWeight, bias: Tensor | None, activation: Activation) -> Tensor:
        if isinstance(weight, PackedWeight):
            return self._gated(len(x), x, weight, bias, activation, UNSORTED)[:, 0]
        return super().gated_linear(x, weight, bias, activation)

    def peaks(self, logits: Tensor, out: Tensor) -> None:
        self.library.launch("find_peaks", out, logits)

    def embed(self, ids: Tensor, weight: AnyWeight) -> Tensor:
        if not isinstance(weight, PackedWeight):
            return super().embed(ids, weight)
        out = self.empty(*ids.shape, weight.inputs, dtype=weight.values.dtype)
        self.library.launch("packed_embedding", out.flatten(0, -2), ids.flatten(), weight.values)
        return out

    def experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, shared: Tensor | None
    ) -> Tensor:
        if not (isinstance(gate_up, PackedWeight) and isinstance(down, PackedWeight)):
            return super().experts(x, weights, ids, gate_up, down, shared)
        order, starts = (self.empty(size, dtype=torch.int64) for size in (ids.numel(), len(down.values) + 1))
        self.library.launch("sort_by_expert", order, starts, ids.flatten())
        inner = self._gated(ids.numel(), x, gate_up, None, Activation.SILU, (order, starts))
        answers = self.empty(ids.numel(), 1, down.outputs, dtype=x.dtype)
        self._multiply_packed(answers, inner, down, None, sorting=(order, starts))
        out = self.empty(*x.shape, dtype=x.dtype)
        self.library.launch("combine_experts", out, answers.view(*ids.shape, -1), weights, ids, shared)
        return out
