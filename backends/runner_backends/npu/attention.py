"""Ascend's fused attention operator, and the shapes that it takes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_backends.npu.cache import NpuCache
from runner_backends.npu.graphs import AclGraphs
from runner_backends.npu.memo import PassMemo
from runner_backends.npu.requests import Requests
from runner_strategies import Partial, Scoring, Sequences

LATENT, ROPE = 512, 64
HEAD_SIZES = range(64, 257, 16)
MOST_REQUESTS, MASK_SIZE = 4096, 2048
MOST_LATENT_HEADS, MOST_LATENT_TOKENS = 128, 16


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
    is_gqa = cache.stride == 2 and query.shape[2] in HEAD_SIZES and query.shape[1] <= 64 * cache.heads
    if not (is_gqa or is_latent(query, cache)) or not _takes_scoring(scoring) or (scoring.window and sequences.visible):
        return False
    return _requests(query, cache, sequences, scoring).capacity <= MOST_REQUESTS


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
        sees_nothing = (visible.device == 0)[:, None]  # the operator needs a key, so these tokens were given one
        out, lse = out[:, :heads], lse[:, :heads, 0]
        return Partial(out.masked_fill(sees_nothing[..., None], 0), lse.masked_fill(sees_nothing, -torch.inf))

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
