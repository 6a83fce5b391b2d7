"""Ascend's fused attention operator, and the shapes that it takes."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_backends.npu.cache import NpuCache
from runner_backends.npu.encoded import EncodedCache
from runner_backends.npu.graphs import AclGraphs
from runner_backends.npu.memo import PassMemo
from runner_backends.npu.requests import Requests
from runner_backends.npu.widening import is_capturing
from runner_strategies import Lengths, Partial, Scoring, Sequences

LATENT, ROPE = 512, 64
HEAD_SIZES = range(64, 257, 16)
MOST_REQUESTS, MASK_SIZE = 4096, 2048
MOST_LATENT_HEADS, MOST_LATENT_TOKENS = 128, 16
LONGEST_INT8_QUERY, LONGEST_INT8_CONTEXT, MOST_INT8_VALUES = 16, 262144, 2**31 - 1


def is_latent(query: Tensor, cache: NpuCache) -> bool:
    """Whether these are the sizes of the operators' latent form."""
    sizes_fit = cache.rope is not None and (cache.value_size, query.shape[2]) == (LATENT, LATENT + ROPE)
    return sizes_fit and query.shape[1] <= MOST_LATENT_HEADS


def _takes_scoring(scoring: Scoring) -> bool:
    return not scoring.soft_cap and (scoring.causal or not scoring.window)


def _requests(query: Tensor, cache: NpuCache, sequences: Sequences, scoring: Scoring) -> Requests:
    """If `sequences` has `visible`, each token is a request of its own."""
    most = 1 if sequences.visible else len(query) if cache.rope is None else MOST_LATENT_TOKENS
    return Requests(sequences, len(query), most, scoring.causal)


def takes_paged(query: Tensor, cache: NpuCache, sequences: Sequences, scoring: Scoring) -> bool:
    """Whether `FusedAttention.paged` takes these operands."""
    has_values = cache.values is not cache.keys and cache.key_size == cache.value_size
    is_gqa = has_values and query.shape[2] in HEAD_SIZES and query.shape[1] <= 64 * cache.heads
    if not (is_gqa or is_latent(query, cache)) or not _takes_scoring(scoring) or (scoring.window and sequences.visible):
        return False
    return _requests(query, cache, sequences, scoring).capacity <= MOST_REQUESTS


def takes_int8(query: Tensor, cache: EncodedCache, sequences: Sequences, scoring: Scoring) -> bool:
    """Whether `FusedAttention.paged_int8` takes these operands, and is the better way."""
    if cache.antiquant is None or scoring.window or scoring.soft_cap:
        return False
    heads_fit = query.shape[2] in HEAD_SIZES and query.shape[2] % 32 == 0 and query.shape[1] <= 64 * cache.heads
    context = sequences.block_table.shape[1] * cache.block_size
    if not heads_fit or context > LONGEST_INT8_CONTEXT or cache.keys.numel() > MOST_INT8_VALUES:
        return False
    if is_capturing() or sequences.visible is not None:
        return True
    # Each token reads its whole context, so a long query is better served by a widened copy.
    return all(end - start <= LONGEST_INT8_QUERY for start, end in pairwise(sequences.query_starts.on_host()))


def _without_unseen(out: Tensor, lse: Tensor, visible: Lengths) -> Partial:
    """The operator needs a key, so the tokens that see none were given one."""
    sees_nothing = (visible.device == 0)[:, None]
    return Partial(out.masked_fill(sees_nothing[..., None], 0), lse.masked_fill(sees_nothing, -torch.inf))


def takes_unpaged(query: Tensor, values: Tensor, scoring: Scoring) -> bool:
    """Whether `FusedAttention.unpaged` takes these operands."""
    sizes = query.shape[2], values.shape[2]
    sizes_fit = (sizes == (192, 128) and not scoring.window) or (sizes[0] == sizes[1] and sizes[0] in HEAD_SIZES)
    return sizes_fit and len(values) > 0 and _takes_scoring(scoring)


class FusedAttention:
    """The operator `npu_fused_infer_attention_score`, which takes its lengths as lists on the host.

    It must be made outside any capture, as it holds a mask on the device.
    """

    def __init__(self, graphs: AclGraphs, memo: PassMemo, device: torch.device) -> None:
        self.graphs = graphs
        self._memo = memo
        self._causal = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8).triu_(1).to(device)

    def _masking(self, scoring: Scoring) -> dict[str, Any]:
        """Mode 3 is the causal mask, in which a request's queries are its last keys. Mode 4 is a band of that."""
        if scoring.window:  # `pre_tokens` does not count the token itself
            return {"sparse_mode": 4, "atten_mask": self._causal, "pre_tokens": scoring.window - 1, "next_tokens": 0}
        return {"sparse_mode": 3, "atten_mask": self._causal} if scoring.causal else {}

    def paged(
        self, query: Tensor, cache: NpuCache, sequences: Sequences, scoring: Scoring, out: Tensor | None
    ) -> Partial:
        """Attention over a paged cache. The result is in `out` only if the operator can write there."""
        (tokens, heads, _), visible = query.shape, sequences.visible
        requests = _requests(query, cache, sequences, scoring)
        table_key = "table", cache.stride, tokens, requests.most
        # The value projection goes head by head, and so wants the heads outermost.
        heads_first = cache.rope is not None and not visible
        settings = {
            **({} if visible else self._masking(scoring)),
            "block_table": self._memo.get(cache, sequences, table_key, lambda: requests.block_table(cache)),
            "block_size": cache.block_size,
            "num_key_value_heads": cache.heads,
            "scale": scoring.scale,
            "input_layout": "TND_NTD" if heads_first else "TND",
            "softmax_lse_flag": bool(visible),
        }
        keys, values = (tensor if cache.is_nz else tensor.flatten(2) for tensor in (cache.keys, cache.values))
        if cache.rope is not None:
            if extra := (1 << (heads - 1).bit_length()) - heads:  # the operator needs a power of two
                query = F.pad(query, (0, 0, 0, extra))
            query, rope = query.split([LATENT, ROPE], dim=2)
            settings["query_rope"] = rope.contiguous()
            settings["key_rope"] = cache.rope if cache.is_nz else cache.rope.flatten(2)
        settings["num_heads"] = all_heads = query.shape[1]
        if out is None or cache.rope is not None or not out.is_contiguous() or out.dtype != query.dtype:
            out = query.new_empty(*((all_heads, tokens) if heads_first else (tokens, all_heads)), cache.value_size)
        lse = query.new_empty((tokens, all_heads, 1) if visible else (1,), dtype=torch.float32)
        self.graphs.attention((query.contiguous(), keys, values), settings, requests.complete, [out, lse])
        if visible is None:
            return Partial(out[:heads].transpose(0, 1) if heads_first else out, lse)
        return _without_unseen(out[:, :heads], lse[:, :heads, 0], visible)

    def paged_int8(self, query: Tensor, cache: EncodedCache, sequences: Sequences, scoring: Scoring) -> Partial:
        """Attention over an int8 cache. Only the decode kernel reads one, so each token is a request of its own."""
        (tokens, heads, size), stored, visible = query.shape, cache.stored, sequences.visible
        requests, table_key = Requests(sequences, tokens, 1, scoring.causal), ("table", stored.stride, tokens, 1)
        settings = {
            **(cache.antiquant or {}),
            "block_table": self._memo.get(cache, sequences, table_key, lambda: requests.block_table(stored)),
            "block_size": cache.block_size,
            "num_heads": heads,
            "num_key_value_heads": cache.heads,
            "scale": scoring.scale,
            "input_layout": "BNSD",
            "softmax_lse_flag": bool(visible),
        }

        def complete(settings: dict[str, Any]) -> dict[str, Any]:
            return requests.complete(settings) | {"actual_seq_lengths": None}  # this layout has no packed queries

        out = query.new_empty(tokens, heads, 1, size)
        lse = query.new_empty((tokens, heads, 1, 1) if visible else (1,), dtype=torch.float32)
        operands = query.contiguous().view(out.shape), stored.keys.flatten(2), stored.values.flatten(2)
        self.graphs.attention(operands, settings, complete, [out, lse])
        out = out.view(query.shape)
        return Partial(out, lse) if visible is None else _without_unseen(out, lse.view(tokens, heads), visible)

    def unpaged(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        """Attention of one request, over keys and values that lie in one piece."""
        out, lse = torch.ops.npu.npu_fused_infer_attention_score(
            *(tensor.contiguous() for tensor in (query, keys, values)),
            **self._masking(scoring),
            actual_seq_lengths=[len(query)],
            actual_seq_lengths_kv=[len(keys)],
            num_heads=query.shape[1],
            num_key_value_heads=keys.shape[1],
            scale=scoring.scale,
            input_layout="TND",
            softmax_lse_flag=True,
        )
        return Partial(out, lse[..., 0])
