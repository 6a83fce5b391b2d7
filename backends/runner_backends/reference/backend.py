"""The backend operations in plain torch: the oracle for every other backend."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_backends.reference import attention, experts, latent, layers, sampling
from runner_backends.reference.memory import host_memory
from runner_graph import HostGraphPool, call_on_host, update_tasks
from runner_graph.host import unrecorded
from runner_graph.pages import map_pages
from runner_strategies import (
    Activation,
    AnyWeight,
    Backend,
    Choice,
    DeviceMemory,
    GraphPool,
    KVCache,
    LatentProlog,
    Lengths,
    Norm,
    PackedWeight,
    Packing,
    Partial,
    Rotary,
    Routing,
    Scoring,
    Sequences,
    Weight,
)

TOKENS_SCORED_AT_ONCE = 16


class ReferenceBackend(Backend):
    """Plain torch, short enough to check by eye."""

    device = torch.device("cpu")
    default_packing: Packing = "never"
    free_tokens = 6
    takes_host_params: ClassVar[bool] = True  # whether attention can be launched with frozen lengths
    _ranks_on_machine = 1

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_logits(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self.empty(*shape, dtype=dtype)

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Kernels fill tensors made here, so a subclass can swap in native ones with the same arguments."""
        call_on_host(kernel, *arguments)

    def share_machine(self, ranks: int) -> None:
        self._ranks_on_machine = ranks

    def memory(self) -> DeviceMemory:
        return host_memory(self._ranks_on_machine)

    def graph_pool(self) -> GraphPool:
        return HostGraphPool()

    def allocate(self, size: int) -> Tensor:
        return torch.frombuffer(map_pages(size), dtype=torch.int8)

    def upload(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor

    def pack(self, weight: Weight) -> AnyWeight:
        return weight

    def multiply(self, out: Tensor, x: Tensor, weight: AnyWeight, bias: Tensor | None) -> None:
        self.run(layers.linear, out, x, weight, bias)

    def linear(
        self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        outputs = weight.outputs if isinstance(weight, PackedWeight) else weight.values.shape[1]
        out = (self.empty_logits if dtype else self.empty)(*x.shape[:-1], outputs, dtype=dtype or x.dtype)
        self.multiply(out.view(-1, 1, outputs), x.reshape(-1, 1, x.shape[-1]), weight, bias)
        return out

    def linear_per_head(self, x: Tensor, weight: AnyWeight, out: Tensor) -> None:
        self.multiply(out, x, weight, None)

    def embed(self, ids: Tensor, weight: AnyWeight) -> Tensor:
        return torch.nn.functional.embedding(ids, weight.values[0])

    def _normalize(self, x: Tensor, summed: Tensor | None, residual: Tensor | None, norm: Norm) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        rows = [t if t is None or t.dim() == 3 else t.reshape(-1, 1, t.shape[-1]) for t in (out, summed, x, residual)]
        self.run(layers.normalize, *rows, norm.gain, norm.bias, float(norm.eps), norm.centred)
        return out

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return self._normalize(x, None, None, norm)

    def add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        summed = self.empty(*x.shape, dtype=x.dtype)
        return self._normalize(x, summed, residual, norm), summed

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        out = self.empty(*x.shape[:-1], x.shape[-1] // (1 + gated), dtype=x.dtype)
        self.run(layers.activate, out.flatten(0, -2), x.flatten(0, -2), activation)
        return out

    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        self.run(layers.rotate, x, positions, rotary.table, rotary.interleaved)

    def kv_cache(self, pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None = None) -> KVCache:
        values = pages[..., :value_size] if pages.shape[-1] == key_size else pages[..., key_size:]
        return KVCache(pages[..., :key_size], values)

    def scratch_cache(self, like: KVCache, tokens: int) -> KVCache:
        entry = like.keys.shape[3]
        return self.kv_cache(like.keys.new_empty(1, 1, tokens, entry), entry, like.values.shape[3])

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        self.run(attention.write_cache, cache.keys, keys, slots)
        if values is not None:
            self.run(attention.write_cache, cache.values, values, slots)

    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        return attention.read_cache(cache.keys, blocks, start, end)

    def paged_attention(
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
            out = self.empty(*query.shape[:2], cache.values.shape[-1], dtype=query.dtype)
        lse = self.empty(*query.shape[:2], dtype=torch.float32)
        starts, lengths = (
            _as_launched(each) if self.takes_host_params else each.device
            for each in (sequences.query_starts, sequences.kv_lens)
        )
        where = sequences.block_table, starts, lengths, sequences.visible and sequences.visible.device
        how = float(scoring.scale), scoring.window, float(scoring.soft_cap), scoring.causal
        self.run(attention.attend, out, lse, query, cache.keys, cache.values, *where, selected, *how)
        return Partial(out, lse)

    def attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        one_block = KVCache(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
        starts = Lengths(torch.arange(2, device=self.device) * len(query))
        lengths = Lengths(torch.full((1,), len(keys), device=self.device))
        nowhere = torch.zeros(1, 1, dtype=torch.int32, device=self.device)
        return self.paged_attention(query, one_block, Sequences(starts, lengths, nowhere, nowhere[0]), scoring)

    def merge(self, first: Partial, second: Partial) -> Partial:
        out, lse = (self.empty(*tensor.shape, dtype=torch.float32) for tensor in (first.out, first.lse))
        self.run(attention.merge, out, lse, first.out, first.lse, second.out, second.lse)
        return Partial(out, lse)

    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        entry, rank = cache.keys.shape[-1], cache.values.shape[-1]
        down = self.linear(hidden, prolog.down)
        source = hidden if prolog.query_norm is None else self.normalize(down[:, :-entry], prolog.query_norm)
        query = self.linear(source, prolog.query_up).unflatten(1, (prolog.heads, -1))
        plain, rope = query[..., : rank - entry], query[..., rank - entry :]
        out = self.empty(len(hidden), prolog.heads, entry, dtype=hidden.dtype)
        self.linear_per_head(plain, prolog.absorb, out[..., :rank])
        norm = prolog.latent_norm.gain, float(prolog.latent_norm.eps)
        angles = positions, prolog.rotary.table, prolog.rotary.interleaved
        self.run(latent.finish_prolog, out[..., rank:], cache.keys, rope, down[:, -entry:], *norm, *angles, slots)
        return out, source

    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        longest = sequences.block_table.shape[1] * cache.keys.shape[2]
        scratch = self.empty(TOKENS_SCORED_AT_ONCE, longest + 16, dtype=torch.float32)  # and a vector to spare
        seen = sequences.visible and sequences.visible.device
        where = sequences.block_table, sequences.query_starts.device, sequences.kv_lens.device
        self.run(latent.select_tokens, out, scores, query, weights, cache.keys, *where, seen, scratch)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights, ids = (self.empty(len(logits), routing.top_k, dtype=dtype) for dtype in (torch.float32, torch.int64))
        how = routing.sigmoid, routing.groups, routing.top_groups, routing.renormalize, float(routing.scale)
        self.run(experts.route, weights, ids, logits, routing.bias, routing.local_ids, *how)
        return weights, ids

    def experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, shared: Tensor | None
    ) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        self.run(experts.experts, out, x, weights, ids, gate_up, down, shared)
        return out

    def truncate(self, logits: Tensor, choice: Choice) -> None:
        self.run(sampling.truncate_logits, logits, choice.temperature, choice.top_k, choice.top_p, choice.min_p)

    def pick(self, logits: Tensor, choice: Choice | None = None) -> Tensor:
        out = self.empty(logits.shape[0], dtype=torch.int64)
        noise = (None, None, None) if choice is None else (choice.temperature, choice.seeds, choice.positions)
        self.run(sampling.pick_tokens, out, logits, *noise)
        return out


def _as_launched(lengths: Lengths) -> Tensor:
    """Under `host_params`, a launch owns a frozen copy of its lengths, as Ascend's attention does."""
    tasks = update_tasks()
    if tasks is None:
        return lengths.device
    with unrecorded():
        frozen = np.array(lengths.on_host())
        tasks.append(lambda: np.copyto(frozen, lengths.on_host()))
        return torch.from_numpy(frozen)
