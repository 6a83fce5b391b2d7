"""The cpu backend. Each kernel here makes its outputs and launches C, whose structs fix the order of arguments."""

import torch
from attrs import field, frozen, validators
from torch import Tensor

from runner_backends import HostBackend
from runner_backends.cpu.library import Instructions, Library
from runner_graph import HostGraphPool
from runner_strategies import (
    Activation,
    AnyWeight,
    Backend,
    Choice,
    GraphPool,
    KVCache,
    LatentProlog,
    Norm,
    PackedWeight,
    Packing,
    Partial,
    Rotary,
    Routing,
    Scoring,
    Sequences,
    Weight,
    kernel,
)

TOKENS_SCORED_AT_ONCE = 16  # by the indexer
WIDEST_VECTOR = 16  # floats; the indexer pads each row of scores to whole vectors

Sorting = tuple[Tensor | None, Tensor | None]  # the rows in the order of their experts, and where each expert's begin
UNSORTED = None, None


@frozen
class CpuOptions:
    """The table `[plugins.cpu]`."""

    threads: int = field(default=0, validator=[validators.ge(0), validators.le(1024)])
    """How many threads run the kernels. 0 takes as many as torch uses."""
    instructions: Instructions = "auto"
    """Which build of the kernels runs. `auto` takes the fastest that the processor supports."""


def _is_packed(weight: AnyWeight) -> bool:
    return isinstance(weight, PackedWeight)


def _is_standard(cache: KVCache) -> bool:
    """A subclass has a format that the C does not know."""
    return type(cache) is KVCache


class CpuBackend(HostBackend):
    """C kernels on packed weights, with graphs that replay in one native call."""

    Options = CpuOptions
    default_packing: Packing = "always"
    cheap_padding = True
    shares_host_memory = True

    def __init__(self, options: CpuOptions) -> None:
        super().__init__(options)
        self.library = Library(options.instructions, options.threads or torch.get_num_threads())

    def share_machine(self, ranks: int) -> None:
        """By now torch has this rank's share of the threads, so the kernels take the same number."""
        super().share_machine(ranks)
        self.library.threads = self.options.threads or torch.get_num_threads()

    def graph_pool(self) -> GraphPool:
        """A pool whose graphs replay consecutive launches in one call into C."""
        return HostGraphPool(self.library.link)

    def pack(self, weight: Weight) -> AnyWeight:
        """Rearranges a weight into panels. The C reads only simple weights, and no quantised embedding."""
        if not weight.is_simple or (weight.use == "lookup" and weight.scales is not None):
            return weight
        return self.library.layout.pack(weight, self.empty_weight)

    def _multiply(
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

    def _multiply_and_gate(
        self, rows: int, x: Tensor, weight: PackedWeight, bias: Tensor | None, gate: Activation, sorting: Sorting
    ) -> Tensor:
        """[rows, 1, half of the outputs]. The product can apply the gate only if both halves are whole panels."""
        fused = weight.outputs % (2 * self.library.layout.panel) == 0
        out = self.empty(rows, 1, weight.outputs // (1 + fused), dtype=x.dtype)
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

    @kernel(Backend.gated_linear, when=_is_packed)
    def _gated_linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, activation: Activation) -> Tensor:
        return self._multiply_and_gate(x.shape[0], x, weight, bias, activation, UNSORTED)[:, 0]

    @kernel(Backend.embed, when=lambda weight: _is_packed(weight) and weight.scales is None)
    def _embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        out = self.empty(*ids.shape, weight.inputs, dtype=weight.values.dtype)
        self.library.launch("packed_embedding", out.flatten(0, -2), ids.flatten(), weight.values)
        return out

    def _launch_norm(self, x: Tensor, summed: Tensor | None, residual: Tensor | None, norm: Norm) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        rows = [t if t is None or t.dim() == 3 else t.reshape(-1, 1, t.shape[-1]) for t in (out, summed, x, residual)]
        self.library.launch("normalize", *rows, norm.gain, norm.bias, float(norm.eps), norm.centred)
        return out

    @kernel(Backend.normalize)
    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return self._launch_norm(x, None, None, norm)

    @kernel(Backend.add_normalize)
    def _add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        summed = self.empty(*x.shape, dtype=x.dtype)
        return self._launch_norm(x, summed, residual, norm), summed

    @kernel(Backend.activate)
    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        out = self.empty(*x.shape[:-1], x.shape[-1] // (1 + gated), dtype=x.dtype)
        self.library.launch("activate", out.flatten(0, -2), x.flatten(0, -2), activation)
        return out

    @kernel(Backend.rotate)
    def _rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        self.library.launch("rotate", x, positions, rotary.table, rotary.interleaved)

    @kernel(Backend.rotate_pair)
    def _rotate_pair(self, query: Tensor, key: Tensor, positions: Tensor, rotary: Rotary) -> None:
        for x in (query, key):
            self.rotate(x, positions, rotary)

    @kernel(Backend.write_kv, when=_is_standard)
    def _write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        self.library.launch("write_cache", cache.keys, keys, slots)
        if values is not None:
            self.library.launch("write_cache", cache.values, values, slots)

    @kernel(Backend.paged_attention, when=_is_standard)
    def _paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        if out is None:
            out = self.empty(*query.shape[:2], cache.value_size, dtype=query.dtype)
        lse = self.empty(*query.shape[:2], dtype=torch.float32)
        lengths = self.lengths_for_launch(sequences.query_starts), self.lengths_for_launch(sequences.kv_lens)
        where = sequences.block_table, *lengths, sequences.visible and sequences.visible.device, selected
        how = float(scoring.scale), scoring.window, float(scoring.soft_cap), scoring.causal
        self.library.launch("attend", out, lse, query, cache.keys, cache.values, *where, *how)
        return Partial(out, lse)

    @kernel(Backend.attention)
    def _attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        return self._paged_attention(query, *KVCache.of_one_request(keys, values, len(query)), scoring)

    @kernel(Backend.merge)
    def _merge(self, first: Partial, second: Partial) -> Partial:
        out, lse = (self.empty(*tensor.shape, dtype=torch.float32) for tensor in (first.out, first.lse))
        self.library.launch("merge", out, lse, first.out, first.lse, second.out, second.lse)
        return Partial(out, lse)

    @kernel(Backend.latent_prolog, when=_is_standard)
    def _latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """After the products, one launch does both ropes, the latent's norm and the cache write."""
        query, latent, source = prolog.project(self, hidden)
        absorbed, rope = prolog.absorb_nope(self, query), prolog.rope_size
        tensors = absorbed[..., -rope:], cache.keys, query[..., -rope:], latent
        norm = prolog.latent_norm.gain, float(prolog.latent_norm.eps)
        angles = positions, prolog.rotary.table, prolog.rotary.interleaved
        self.library.launch("finish_prolog", *tensors, *norm, *angles, slots)
        return absorbed, source

    @kernel(Backend.select_tokens, when=_is_standard)
    def _select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        longest = sequences.block_table.shape[1] * cache.block_size
        scratch = self.empty(TOKENS_SCORED_AT_ONCE, longest + WIDEST_VECTOR, dtype=torch.float32)
        lengths = sequences.query_starts.device, sequences.kv_lens.device
        where = sequences.block_table, *lengths, sequences.visible and sequences.visible.device
        self.library.launch("select_tokens", out, scores, query, weights, cache.keys, *where, scratch)

    @kernel(Backend.route)
    def _route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights, ids = (self.empty(len(logits), routing.top_k, dtype=dtype) for dtype in (torch.float32, torch.int64))
        how = routing.sigmoid, routing.groups, routing.top_groups, routing.renormalize, float(routing.scale)
        self.library.launch("route", weights, ids, logits, routing.bias, routing.local_ids, *how)
        return weights, ids

    @kernel(Backend.experts, when=lambda gate_up, down: _is_packed(gate_up) and _is_packed(down))
    def _experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: PackedWeight, down: PackedWeight, shared: Tensor | None
    ) -> Tensor:
        order, starts = (self.empty(size, dtype=torch.int64) for size in (ids.numel(), len(down.values) + 1))
        self.library.launch("sort_by_expert", order, starts, ids.flatten())
        inner = self._multiply_and_gate(ids.numel(), x, gate_up, None, Activation.SILU, (order, starts))
        outputs = self.empty(ids.numel(), 1, down.outputs, dtype=x.dtype)
        self._multiply(outputs, inner, down, None, sorting=(order, starts))
        out = self.empty(*x.shape, dtype=x.dtype)
        self.library.launch("combine_experts", out, outputs.view(*ids.shape, -1), weights, ids, shared)
        return out

    @kernel(Backend.peaks)
    def _peaks(self, logits: Tensor, out: Tensor) -> None:
        self.library.launch("find_peaks", out, logits)

    @kernel(Backend.truncate)
    def _truncate(self, logits: Tensor, choice: Choice) -> None:
        self.library.launch("truncate_logits", logits, choice.temperature, choice.top_k, choice.top_p, choice.min_p)

    @kernel(Backend.pick)
    def _pick(self, logits: Tensor, choice: Choice | None = None) -> Tensor:
        out = self.empty(logits.shape[0], dtype=torch.int64)
        noise = (None, None, None) if choice is None else (choice.temperature, choice.seeds, choice.positions)
        self.library.launch("pick_tokens", out, logits, *noise)
        return out
