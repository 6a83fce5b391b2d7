"""The operations that every backend has. Each body here is the portable default, which runs if no kernel accepts."""

from functools import reduce
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from attrs import evolve
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies.batch import Sequences
from runner_strategies.dispatch import KernelTable, operation
from runner_strategies.errors import Refusal
from runner_strategies.lengths import Ints, Lengths
from runner_strategies.operands import (
    Activation,
    Choice,
    ExpertMLP,
    KVCache,
    LatentProlog,
    Norm,
    Partial,
    Rotary,
    Routing,
    Scoring,
)
from runner_strategies.portable import attention, experts, indexer, layers, logits_processing, sampling
from runner_strategies.portable.cache import read_span, write_on_host, write_static
from runner_strategies.runtime import Runtime
from runner_strategies.sampling import HostChoice, TokenPenalties
from runner_strategies.weights import AnyWeight, Weight

ALIGNMENT = 64  # bytes, of each array in a joint upload


def _unpacked(weight: AnyWeight, name: str) -> Weight:
    if not isinstance(weight, Weight):
        raise Refusal(
            f"the backend packed a weight, but none of its kernels for {name} accepts these operands; "
            'set packing = "never" under [weights]'
        )
    return weight


class Operations(Runtime, KernelTable):
    """The part of a `Backend` that computes.

    Any operation may be recorded in a graph, except `mask_logits` and those after it, which only the sampler calls. A
    tensor's last dimension is always dense. `T` is the number of tokens, and `L` the number of rows of float32 logits.
    """

    def upload_lengths(self, values: Ints, longest_run: int | None = None) -> Lengths:
        """Lengths that the host knows, in the integer type that this backend's kernels want."""
        return Lengths(self.upload(values.astype(np.int32) if self.int32_lengths else values), values, longest_run)

    def upload_all(self, *arrays: NDArray[np.generic]) -> list[Tensor]:
        """`upload` for several arrays, in one copy. The tensors are contiguous."""
        if self.shares_host_memory:
            return [self.upload(np.ascontiguousarray(array)) for array in arrays]
        starts = list(accumulate((-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays), initial=0))
        packed = np.empty(starts[-1] + ALIGNMENT, dtype=np.uint8)
        parts = [np.ndarray(a.shape, a.dtype, packed, start) for a, start in zip(arrays, starts, strict=False)]
        for part, array in zip(parts, arrays, strict=True):
            part[...] = array
        uploaded = self.upload(packed)
        return [
            uploaded[start : start + part.nbytes].view(torch.from_numpy(part).dtype).view(part.shape)
            for part, start in zip(parts, starts, strict=False)
        ]

    def sampling_bytes(self, rows: int, vocab_size: int) -> int:
        """The memory that the sampler's operations need for this many rows of logits, beyond their operands."""
        return 0 if self.reads_on_host else sampling.STATIC_BYTES_PER_LOGIT * rows * vocab_size

    @operation
    def linear(
        self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """[..., inputs] -> [..., outputs], in `dtype` or else that of `x`. The bias is float32."""
        weight = _unpacked(weight, "linear")
        out = (self.empty_logits if dtype else self.empty)(*x.shape[:-1], weight.outputs, dtype=dtype or x.dtype)
        self.launch(layers.linear, out.view(-1, 1, weight.outputs), x.reshape(-1, 1, x.shape[-1]), weight, bias)
        return out

    @operation
    def linear_per_head(self, x: Tensor, weight: AnyWeight, out: Tensor) -> None:
        """Fills [T, heads, outputs] from [T, heads, inputs], with one matrix for each head."""
        self.launch(layers.linear, out, x, _unpacked(weight, "linear_per_head"), None)

    @operation
    def gated_linear(self, x: Tensor, weight: AnyWeight, bias: Tensor | None, activation: Activation) -> Tensor:
        """`linear` of [T, inputs], and then a gated `activate`."""
        return self.activate(self.linear(x, weight, bias), activation, gated=True)

    @operation
    def embed(self, ids: Tensor, weight: AnyWeight) -> Tensor:
        """The weight's row for each id: [...] -> [..., inputs]. A quantised weight gives float32."""
        weight = _unpacked(weight, "embed")
        if weight.is_simple and weight.scales is None:
            return F.embedding(ids, weight.values[0])
        out = self.empty(*ids.shape, weight.inputs, dtype=torch.float32)
        self.launch(layers.embed, out.view(-1, weight.inputs), ids.flatten(), weight)
        return out

    @operation
    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy of `x` in another type of float."""
        return x.to(dtype, copy=True)

    @operation
    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """The norm over the last dimension."""
        out = self.empty(*x.shape, dtype=x.dtype)
        self.launch(layers.normalize, out, x, norm)
        return out

    @operation
    def add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        out, summed = (self.empty(*x.shape, dtype=x.dtype) for _ in range(2))
        self.launch(layers.add_normalize, out, summed, x, residual, norm)
        return out, summed

    @operation
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """The activation of each value. If `gated`, the activated first half of each row times its second half."""
        out = self.empty(*x.shape[:-1], x.shape[-1] // (2 if gated else 1), dtype=x.dtype)
        self.launch(layers.activate, out, x, activation)
        return out

    @operation
    def apply_gate(self, x: Tensor, gate: Tensor, sigmoid: bool) -> Tensor:
        """[T, size] times `gate`, or times its sigmoid. `gate` is [T, size] or [T, 1], in any type of float."""
        return (x * (gate.float().sigmoid() if sigmoid else gate)).to(x.dtype)

    @operation
    def add(self, x: Tensor, other: Tensor) -> Tensor:
        """The sum of two tensors of [T, size], which have one type."""
        return x + other

    @operation
    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """Rope on the leading part of each head of [T, heads, size], in place.

        A kernel may reorder the rotated lanes, if it does so for all queries and keys that share the `rotary`.
        """
        self.launch(layers.rotate, x, positions, rotary)

    @operation
    def rotate_pair(self, query: Tensor, key: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """`rotate` on a query and on its key, which may have fewer heads."""
        self.rotate(query, positions, rotary)
        self.rotate(key, positions, rotary)

    @operation
    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        """Stores each token of [T, heads, size] in its slot. A latent cache gets no `values`.

        A token with a negative slot is dropped, or written to the reserved block 0.
        """
        self.launch(write_on_host if self.reads_on_host else write_static, cache, keys, values, slots)

    @operation
    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        """[end - start, heads, key size]: a run of one request's keys, given its row of the block table."""
        return read_span(cache, blocks, start, end)[0]

    @operation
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
        """Attention of [T, heads, key size] over the cache. The result goes into `out`, if that is given.

        `selected`, int32 [T, k], limits each token to those positions, of which -1 means none. It takes the place of
        any window. The log-sum-exp is promised only if `sequences` has `visible`. Padding tokens get any values.
        """
        if not self.reads_on_host:
            whole = reduce(self.merge, attention.paged_static(query, cache, sequences, scoring, selected))
            return Partial(whole.out.to(query.dtype) if out is None else out.copy_(whole.out), whole.lse)
        if out is None:
            out = self.empty(*query.shape[:2], cache.value_size, dtype=query.dtype)
        result = Partial(out, self.empty(*query.shape[:2], dtype=torch.float32))
        sequences = evolve(
            sequences,
            query_starts=Lengths(self.lengths_for_launch(sequences.query_starts)),
            kv_lens=Lengths(self.lengths_for_launch(sequences.kv_lens)),
        )
        self.launch(attention.paged_on_host, result, query, cache, sequences, scoring, selected)
        return result

    @operation
    def attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        """Attention of one request, over keys and values that are given as [tokens, heads, size]."""
        if not self.reads_on_host:
            return attention.unpaged_static(query, keys, values, scoring)
        return self.paged_attention(query, *KVCache.of_one_request(keys, values, len(query)), scoring)

    @operation
    def merge(self, first: Partial, second: Partial) -> Partial:
        """Attention over the keys of both parts, in float32."""
        result = Partial(*(self.empty(*tensor.shape, dtype=torch.float32) for tensor in (first.out, first.lse)))
        self.launch(attention.merge, result, first, second)
        return result

    @operation
    def add_sinks(self, attended: Partial, sinks: Tensor, out: Tensor) -> None:
        """Fills `out` with attention whose softmax has one more score for each head, with a value of zero.

        `sinks` is float32 [heads]. `out` may be `attended.out`.
        """
        self.launch(attention.add_sinks, out, attended, sinks)

    @operation
    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Caches each token's latent. Returns the absorbed query, and what `query_up` was applied to."""
        query, entries, source = prolog.project_and_rotate(self, hidden, positions)
        self.write_kv(cache, entries, None, slots)
        return prolog.absorb_query(self, query), source

    @operation
    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        """Sparse attention's indexer. A key's score is the sum over the heads of `weight * relu(query . key)`.

        `out`, int32 [T, k], gets the best positions in any order, and then -1. `scores`, float32 [T, k], gets their
        scores, and then minus infinity.
        """
        select = indexer.select_on_host if self.reads_on_host else indexer.select_static
        self.launch(select, out, scores, query, weights, cache, sequences)

    @operation
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The weights and the ids of each token's experts, both [T, top_k], from float32 logits."""
        weights, ids = (self.empty(len(logits), routing.top_k, dtype=dtype) for dtype in (torch.float32, torch.int64))
        self.launch(experts.route, weights, ids, logits, routing)
        return weights, ids

    @operation
    def experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, shared: Tensor | None
    ) -> Tensor:
        """The weighted sum of the chosen SwiGLU experts, plus the shared experts' output. An id of -1 adds nothing."""
        out = self.empty(*x.shape, dtype=x.dtype)
        mix = experts.experts_on_host if self.reads_on_host else experts.experts_static
        self.launch(mix, out, x, weights, ids, _unpacked(gate_up, "experts"), _unpacked(down, "experts"), shared)
        return out

    @operation
    def custom_experts(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: AnyWeight,
        down: AnyWeight,
        shared: Tensor | None,
        mlp: ExpertMLP,
    ) -> Tensor:
        """`experts` for those that have biases or another activation."""
        out = self.empty(*x.shape, dtype=x.dtype)
        mix = experts.experts_on_host if self.reads_on_host else experts.experts_static
        matrices = _unpacked(gate_up, "custom_experts"), _unpacked(down, "custom_experts")
        self.launch(mix, out, x, weights, ids, *matrices, shared, mlp)
        return out

    @operation
    def peaks(self, logits: Tensor, out: Tensor) -> None:
        """Fills float32 [rows] with each row's largest logit, or with NaN if the row holds one."""
        torch.amax(logits, 1, out=out)

    @operation
    def truncate(self, logits: Tensor, choice: Choice) -> None:
        """Applies temperature, min-p, top-k and top-p to float32 logits, in that order and in place."""
        self.launch(sampling.truncate_on_host if self.reads_on_host else sampling.truncate_static, logits, choice)

    @operation
    def pick(self, logits: Tensor, choice: Choice | None = None) -> Tensor:
        """One valid token for each row: a draw that depends only on seed and position, or else the largest logit."""
        out = self.empty(logits.shape[0], dtype=torch.int64)
        self.launch(sampling.pick_on_host if self.reads_on_host else sampling.pick_static, out, logits, choice)
        return out

    @operation
    def mask_logits(self, logits: Tensor, indices: Tensor, bitmask: Tensor) -> None:
        """In the rows at `indices`, sets the logits of the tokens whose bit is 0 to minus infinity.

        `bitmask` is uint8 [indices, bytes]. It has a bit for each token, and the lowest bit of a byte comes first.
        """
        if self.reads_on_host:
            logits_processing.mask_on_host(logits, indices, bitmask)
        else:
            logits_processing.mask_static(logits, indices, bitmask, self.upload(logits_processing.BYTE_MASKS))

    @operation
    def penalize_logits(self, logits: Tensor, penalties: TokenPenalties) -> None:
        """Applies the repetition penalty, and then the frequency and presence penalties, in place."""
        penalize = logits_processing.penalize_on_host if self.reads_on_host else logits_processing.penalize_static
        penalize(logits, penalties)

    @operation
    def sample_logits(self, logits: Tensor, choice: HostChoice) -> tuple[Tensor, Tensor]:
        """`truncate` and then `pick`, for a batch in which some row has a temperature. It may change `logits`.

        Returns the [L] tokens and the truncated logits. A kernel may have noise of its own, if that depends only on the
        seed, the position and the token.
        """
        arrays = choice.temperature, choice.top_k, choice.top_p, choice.min_p, choice.seeds
        temperature, top_k, top_p, min_p, seeds, divisors = self.upload_all(*arrays, choice.divisors)
        uploaded = Choice(temperature, top_k, top_p, min_p, seeds, choice.positions.device)
        if self.reads_on_host or ((choice.top_k < logits.shape[1]) | (choice.top_p < 1)).any():
            self.truncate(logits, uploaded)
        else:  # only top-k and top-p need a search or a sort
            logits.div_(divisors)
            if choice.min_p.any():
                logits.masked_fill_(logits < logits.amax(1, keepdim=True) + min_p[:, None].log(), -torch.inf)
        return self.pick(logits, uploaded), logits

    @operation
    def verify_drafts(
        self, sampled: Tensor, table: Tensor, cells: Tensor, checks: Tensor, tokens: Tensor, rejected: Tensor
    ) -> None:
        """Compares the [L] sampled tokens with the drafts in `table[cells]`, and then writes them over the drafts.

        `checks` is int32 [2, requests, D]. For each draft it has the index into L, and how many of its request's drafts
        are rejected if this one differs. Padding has 0 for both. `rejected` gets each request's largest such number,
        and `tokens` gets the sampled tokens. Those two and `table` are int32.
        """
        differs = table.index_select(0, cells) != tokens.copy_(sampled)
        torch.amax(differs.index_select(0, checks[0].flatten()).view_as(checks[1]) * checks[1], 1, out=rejected)
        table.scatter_(0, cells, tokens)

    @operation
    def score_logits(self, logits: Tensor, ids: Tensor, values: Tensor, ranks: Tensor, normalize: bool) -> None:
        """Fills `values` with the logprobs of the [L, W] `ids`, or with their logits without `normalize`.

        `ranks`, int32 [L], gets the number of logits that are at least as large as that of the row's first id.
        """
        score = logits_processing.score_on_host if self.reads_on_host else logits_processing.score_static
        score(logits, ids, values, ranks, normalize)
