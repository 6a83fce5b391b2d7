"""The cpu backend's kernels that read packed weights."""

from typing import Any

import torch
from torch import Tensor

from runner_backends import HostBackend
from runner_backends.cpu.library import DTYPES, Library
from runner_backends.cpu.packing import CHUNK, Codes, QuantizedWeight, can_pack
from runner_strategies import (
    Activation,
    AnyWeight,
    Backend,
    EngineTraits,
    ExpertMLP,
    InputQuantization,
    InputTransform,
    LowRank,
    PackedWeight,
    Routing,
    Weight,
    kernel,
)

Sorting = tuple[Tensor | None, Tensor | None]  # the rows in the order of their experts, and where each expert's begin
UNSORTED = None, None
ROUNDED_TYPES = None, torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2  # in the order of the enum in rounding.h
NOT_ROUNDED = None, None, None, 0, 0, 0, 0, 0.0, 0.0, 0.0


def _is_packed(weight: AnyWeight) -> bool:
    return isinstance(weight, PackedWeight)


def _are_packed(gate_up: AnyWeight, down: AnyWeight) -> bool:
    return _is_packed(gate_up) and _is_packed(down)


def _rounding(how: InputQuantization | None) -> tuple[Any, ...]:
    """The fields of `Rounding` in rounding.h."""
    if how is None:
        return NOT_ROUNDED
    kind = ROUNDED_TYPES.index(how.dtype), how.group or 0, how.symmetric, DTYPES.index(how.scale_dtype)
    return how.scale, how.zero_point, how.global_scale, *kind, *map(float, how.limits), float(how.clip)


def _quantization(weight: PackedWeight) -> tuple[Any, ...]:
    """The fields of `Quantization` in codes.h."""
    if not isinstance(weight, QuantizedWeight):
        return Codes.NONE, bytes(16), 1.0, 0, None, None, False, *NOT_ROUNDED
    codes = weight.codes, weight.levels, weight.unit, weight.offset, weight.zero_points, weight.output_scales
    return *codes, weight.in_integers, *_rounding(weight.rounding)


def _check_width(x: Tensor, inputs: int) -> None:
    if x.shape[-1] != inputs:
        raise ValueError(f"a weight with {inputs} inputs was given rows of {x.shape[-1]}")


class ProductKernels(HostBackend):
    """Linear layers and their adapters, the embedding and experts."""

    library: Library
    _multiplies_integers = False

    def check_engine(self, engine: EngineTraits) -> None:
        """Also notes whether to round inputs. Someone who asks for float32 wants accuracy before speed."""
        super().check_engine(engine)
        self._multiplies_integers = self.library.layout.has_integers and engine.model.dtype != torch.float32

    def input_rounding(self, weight: Weight) -> InputQuantization | None:
        """In place of any rounding to integers, int8 in small groups. It loses far less than by token."""
        asked, group = weight.input_quantization, weight.block[1] if weight.block[1] < weight.inputs else CHUNK
        if not self._multiplies_integers or asked is None or asked.dtype != torch.int8 or group % CHUNK:
            return None
        return InputQuantization(torch.int8, group=group)

    def pack(self, weight: Weight) -> AnyWeight:
        """Rearranges a weight into panels, if the kernels can read its kind."""
        return self.library.layout.pack(weight, self.empty_weight) if can_pack(weight) else weight

    def _transformed(self, x: Tensor, transform: InputTransform) -> Tensor:
        _check_width(x, transform.inputs)
        out = self.empty(*x.shape[:-1], transform.left.shape[1] * len(transform.right), dtype=torch.float32)
        self.library.launch("kronecker_transform", out.flatten(0, 1), x.flatten(0, 1), transform.left, transform.right)
        return out

    def _multiply(
        self,
        out: Tensor,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        gate: Activation | None = None,
        sorting: Sorting = UNSORTED,
    ) -> None:
        name = "packed_linear"
        quantization: tuple[Any, ...] = ()
        if isinstance(weight, QuantizedWeight):
            name, quantization = "quantized_linear", _quantization(weight)
            x = x if weight.transform is None else self._transformed(x, weight.transform)
        _check_width(x, weight.inputs)
        how = bias, -1 if gate is None else gate, *sorting, out.shape[0] // max(x.shape[0], 1)
        self.library.launch(name, out, x, weight.values, weight.scales, weight.span, *how, *quantization)

    def _multiply_and_gate(
        self,
        rows: int,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        gate: Activation,
        sorting: Sorting,
        dtype: torch.dtype,
    ) -> Tensor:
        """[rows, 1, half of the outputs]. The product can apply the gate only if both halves are whole panels."""
        fused = weight.outputs % (2 * self.library.layout.panel) == 0
        out = self.empty(rows, 1, weight.outputs // (1 + fused), dtype=dtype)
        self._multiply(out, x[:, None], weight, bias, gate if fused else None, sorting)
        return out if fused else self.activate(out, gate, gated=True)

    @kernel(Backend.linear, when=_is_packed)
    def _linear(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = (self.empty_logits if dtype else self.empty)(*x.shape[:-1], weight.outputs, dtype=dtype or x.dtype)
        self._multiply(out.view(-1, 1, weight.outputs), x.reshape(-1, 1, x.shape[-1]), weight, bias)
        return out

    @kernel(Backend.linear_per_head, when=_is_packed)
    def _linear_per_head(self, x: Tensor, weight: PackedWeight, out: Tensor) -> None:
        self._multiply(out, x, weight, None)

    @kernel(Backend.gated_linear, when=_is_packed, honours=["relu2"])
    def _gated_linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, activation: Activation) -> Tensor:
        return self._multiply_and_gate(x.shape[0], x, weight, bias, activation, UNSORTED, x.dtype)[:, 0]

    @kernel(Backend.add_low_rank)
    def _add_low_rank(self, out: Tensor, x: Tensor, adapters: LowRank, slots: Tensor) -> None:
        _check_width(x, adapters.down.shape[3])
        reduced = self.empty(*x.shape[:2], adapters.down.shape[2], dtype=torch.float32)
        matrices = adapters.down, adapters.up, adapters.ranks, adapters.starts
        self.library.launch("add_low_rank", out, reduced, x, *matrices, slots)

    @kernel(Backend.embed, when=_is_packed)
    def _embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        out = self.empty(
            *ids.shape, weight.inputs, dtype=weight.values.dtype if weight.scales is None else torch.float32
        )
        table = out.flatten(0, -2), ids.flatten(), weight.values
        if weight.scales is None:
            self.library.launch("packed_embedding", *table)
        else:
            self.library.launch("quantized_embedding", *table, weight.scales, weight.span, *_quantization(weight))
        return out

    @kernel(Backend.route, honours=["expert_scales"])
    def _route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights, ids = (self.empty(len(logits), routing.top_k, dtype=dtype) for dtype in (torch.float32, torch.int64))
        how = routing.sigmoid, routing.groups, routing.top_groups, routing.renormalize, float(routing.scale)
        self.library.launch("route", weights, ids, logits, routing.bias, routing.local_ids, routing.expert_scales, *how)
        return weights, ids

    def _sort_by_expert(self, ids: Tensor, experts: int) -> Sorting:
        order, starts = (self.empty(size, dtype=torch.int64) for size in (ids.numel(), experts + 1))
        self.library.launch("sort_by_expert", order, starts, ids.flatten())
        return order, starts

    def _combine(self, x: Tensor, outputs: Tensor, weights: Tensor, ids: Tensor, shared: Tensor | None) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        self.library.launch("combine_experts", out, outputs.view(*ids.shape, -1), weights, ids, shared)
        return out

    @kernel(Backend.experts, when=_are_packed)
    def _experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: PackedWeight, down: PackedWeight, shared: Tensor | None
    ) -> Tensor:
        sorting = self._sort_by_expert(ids, len(down.values))
        # A quantised product reads float32 as fast as any type, and its inputs should not be rounded twice.
        between = torch.float32 if isinstance(down, QuantizedWeight) else x.dtype
        inner = self._multiply_and_gate(ids.numel(), x, gate_up, None, Activation.SILU, sorting, between)
        outputs = self.empty(ids.numel(), 1, down.outputs, dtype=x.dtype)
        self._multiply(outputs, inner, down, None, sorting=sorting)
        return self._combine(x, outputs, weights, ids, shared)

    @kernel(Backend.custom_experts, when=_are_packed, honours=["relu2", "ungated", "limits_activated"])
    def _custom_experts(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        shared: Tensor | None,
        mlp: ExpertMLP,
    ) -> Tensor:
        sorting, rows = self._sort_by_expert(ids, len(down.values)), ids.numel()
        both, inner = (
            self.empty(rows, 1, gate_up.outputs // parts, dtype=torch.float32) for parts in (1, 1 + mlp.gated)
        )
        self._multiply(both, x[:, None], gate_up, mlp.gate_up_bias, sorting=sorting)
        gate = mlp.activation, mlp.limits_activated, float(mlp.alpha), float(mlp.limit), float(mlp.up_offset)
        self.library.launch("gate_experts", inner[:, 0], both[:, 0], ids.flatten(), *gate)
        outputs = self.empty(rows, 1, down.outputs, dtype=x.dtype)
        self._multiply(outputs, inner, down, mlp.down_bias, sorting=sorting)
        return self._combine(x, outputs, weights, ids, shared)
