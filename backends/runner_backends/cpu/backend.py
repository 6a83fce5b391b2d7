"""The reference backend's operations on native kernels."""

from collections.abc import Callable
from typing import Any

import torch
from attrs import field, frozen, validators
from torch import Tensor

from runner_backends.cpu import packing
from runner_backends.cpu.library import Instructions, Library
from runner_backends.reference.backend import ReferenceBackend
from runner_graph import HostGraphPool
from runner_graph.arena import Arena
from runner_strategies import Activation, AnyWeight, GraphPool, PackedWeight, Packing, Weight

NEED_PACKED_WEIGHTS = {"linear", "experts"}  # their native forms are launched below, under other names


@frozen
class CpuOptions:
    threads: int = field(default=0, validator=[validators.ge(0), validators.le(1024)])  # 0: as many as torch uses
    instructions: Instructions = "auto"


class CpuBackend(ReferenceBackend):
    """C kernels on packed weights, with graphs that replay in one native call."""

    Options = CpuOptions
    default_packing: Packing = "always"

    def __init__(self, options: CpuOptions) -> None:
        super().__init__(options)
        self.library = Library(options.instructions, options.threads or torch.get_num_threads())
        self._weights = Arena()

    def share_machine(self, index: int, ranks: int) -> None:
        super().share_machine(index, ranks)
        self.library.threads = self.options.threads or torch.get_num_threads()

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        if kernel.__name__ in NEED_PACKED_WEIGHTS:
            super().run(kernel, *arguments)
        else:
            self.library.launch(kernel.__name__, *arguments)

    def graph_pool(self) -> GraphPool:
        return HostGraphPool(self.library.link)

    def pack(self, weight: Weight) -> AnyWeight:
        return packing.pack(weight, self._weights)

    def _multiply_packed(
        self, out: Tensor, x: Tensor, weight: PackedWeight, bias: Tensor | None, *sorting: Tensor | None
    ) -> None:
        if x.shape[-1] != weight.inputs:
            raise ValueError(f"a weight with {weight.inputs} inputs was given rows of {x.shape[-1]}")
        fan_out = len(out) // max(len(x), 1)
        self.library.launch("packed_linear", out, x, weight.values, weight.scales, weight.span, bias, *sorting, fan_out)

    def multiply(self, out: Tensor, x: Tensor, weight: AnyWeight, bias: Tensor | None) -> None:
        if isinstance(weight, PackedWeight):
            self._multiply_packed(out, x, weight, bias, None, None)
        else:
            super().multiply(out, x, weight, bias)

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
        inner = self.empty(ids.numel(), 1, gate_up.outputs, dtype=x.dtype)
        self._multiply_packed(inner, x[:, None], gate_up, None, order, starts)
        inner = self.activate(inner, Activation.SILU, gated=True)
        answers = self.empty(ids.numel(), 1, down.outputs, dtype=x.dtype)
        self._multiply_packed(answers, inner, down, None, order, starts)
        out = self.empty(*x.shape, dtype=x.dtype)
        self.library.launch("combine_experts", out, answers.view(*ids.shape, -1), weights, ids, shared)
        return out
