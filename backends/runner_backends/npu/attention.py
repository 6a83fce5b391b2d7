"""Ascend's fused attention operators, and the shapes that their documentation allows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_backends.npu.cache import NpuCache
from runner_backends.npu.graphs import AclGraphs
from runner_strategies import KVCache, Partial, Scoring, Sequences

LATENT, ROPE, INDEX = 512, 64, 128
MOST_REQUESTS, MOST_SELECTED, MASK_SIZE = 4096, 2048, 2048


def _is_latent(query: Tensor, cache: NpuCache) -> bool:
    heads = query.shape[1]
    sizes_fit = cache.rope is not None and (cache.value_size, query.shape[2]) == (LATENT, LATENT + ROPE)
    return sizes_fit and heads <= 128 and heads & (heads - 1) == 0


def _with_padding(sequences: Sequences, cache: NpuCache, tokens: int) -> dict[str, Tensor]:
    """The operators want every token in a request, so padding becomes one more."""
    return {
        "block_table": F.pad(cache.table(sequences.block_table), (0, 0, 0, 1)),
        "ends": F.pad(sequences.query_starts.device[1:], (0, 1), value=tokens).int(),
        "lengths": F.pad(sequences.kv_lens.device, (0, 1)).int(),
    }


def _block_table_by_token(sequences: Sequences, tokens: int) -> Tensor:
    """[T, blocks]: the row of each token's request. Padding tokens get a row of zeros."""
    ends = sequences.query_starts.device[1:]
    requests = (torch.arange(tokens, device=ends.device)[:, None] >= ends).sum(1)
    return F.pad(sequences.block_table, (0, 0, 0, 1))[requests]


def takes_paged(query: Tensor, cache: NpuCache, sequences: Sequences, scoring: Scoring) -> bool:
    """Whether `FusedAttention.paged` takes these operands."""
    requests = len(query) if sequences.visible else len(sequences.kv_lens.device) + 1
    is_gqa = cache.stride == 2 and query.shape[2] in (128, 192) and query.shape[1] <= 64 * cache.heads
    sizes_fit = (is_gqa or _is_latent(query, cache)) and requests <= MOST_REQUESTS
    return sizes_fit and not (scoring.window or scoring.soft_cap)


def takes_unpaged(query: Tensor, values: Tensor, scoring: Scoring) -> bool:
    """Whether `FusedAttention.unpaged` takes these operands."""
    sizes_fit = (query.shape[2], values.shape[2]) in ((128, 128), (192, 128), (192, 192))
    return sizes_fit and len(values) > 0 and not (scoring.window or scoring.soft_cap)


class FusedAttention:
    """The operator `npu_fused_infer_attention_score`, which takes its lengths as lists on the host."""

    def __init__(self, graphs: AclGraphs, device: torch.device) -> None:
        self._graphs = graphs
        self._causal = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device=device).triu_(1)

    def _masking(self, causal: bool) -> dict[str, Any]:
        return {"sparse_mode": 3, "atten_mask": self._causal} if causal else {}

    def paged(self, query: Tensor, cache: NpuCache, sequences: Sequences, scoring: Scoring) -> Partial:
        """Attention over a paged cache.

        If `sequences` has `visible`, each token is passed as a request of its own. Otherwise the padding tokens are
        passed as one more request.
        """
        (tokens, heads, _), visible_lens = query.shape, sequences.visible
        table = _block_table_by_token(sequences, tokens) if visible_lens else F.pad(sequences.block_table, (0, 0, 0, 1))

        def lists() -> dict[str, list[int]]:
            ends = range(1, tokens + 1) if visible_lens else [*sequences.query_starts.on_host()[1:], tokens]
            lengths = visible_lens.on_host() if visible_lens else [*sequences.kv_lens.on_host(), 1]
            return {"actual_seq_lengths": list(ends), "actual_seq_lengths_kv": [max(length, 1) for length in lengths]}

        # The value projection goes head by head, and so wants the heads outermost.
        heads_first = cache.rope is not None and not visible_lens
        settings = {
            **self._masking(scoring.causal and not visible_lens),
            "block_table": cache.table(table),
            "block_size": cache.block_size,
            "num_heads": heads,
            "num_key_value_heads": cache.heads,
            "scale": scoring.scale,
            "input_layout": "TND_NTD" if heads_first else "TND",
            "softmax_lse_flag": bool(visible_lens),
        }
        keys, values = (tensor if cache.is_nz else tensor.flatten(2) for tensor in (cache.keys, cache.values))
        if cache.rope is not None:
            query, rope = query.split([LATENT, ROPE], dim=2)
            settings |= {
                "query_rope": rope.contiguous(),
                "key_rope": cache.rope if cache.is_nz else cache.rope.flatten(2),
            }
        out = query.new_empty(*((heads, tokens) if heads_first else (tokens, heads)), cache.value_size)
        lse = query.new_empty((tokens, heads, 1) if visible_lens else (1,), dtype=torch.float32)
        self._graphs.attention((query.contiguous(), keys, values), settings, lists, [out, lse])
        if not visible_lens:
            return Partial(out.transpose(0, 1) if heads_first else out, lse)
        sees_nothing = (visible_lens.device == 0)[:, None]  # the operator needs a key, so these tokens were given one
        return Partial(out.masked_fill(sees_nothing[..., None], 0), lse[..., 0].masked_fill(sees_nothing, -torch.inf))

    def unpaged(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        """Attention of one request, over keys and values that lie in one piece."""
        out, lse = torch.ops.npu.npu_fused_infer_attention_score(
            *(tensor.contiguous() for tensor in (query, keys, values)),
            **self._masking(scoring.causal),
            actual_seq_lengths=[len(query)],
            actual_seq_lengths_kv=[len(keys)],
            num_heads=query.shape[1],
            num_key_value_heads=keys.shape[1],
            scale=scoring.scale,
            input_layout="TND",
            softmax_lse_flag=True,
        )
        return Partial(out, lse[..., 0])


def takes_sparse(query: Tensor, cache: KVCache, sequences: Sequences, selected: Tensor | None) -> bool:
    """Whether `sparse` takes these operands. Its operator gives no log-sum-exp from a paged cache."""
    if type(cache) is not NpuCache or selected is None:
        return False
    return _is_latent(query, cache) and not cache.is_nz and not sequences.visible


def sparse(query: Tensor, cache: NpuCache, sequences: Sequences, scoring: Scoring, selected: Tensor) -> Partial:
    """Latent attention over the positions that are selected for each token."""
    padded = _with_padding(sequences, cache, len(query))
    out, _, unused = torch.ops.npu.npu_sparse_flash_attention(
        *(query[..., :LATENT].contiguous(), cache.keys, cache.values, selected[:, None].contiguous(), scoring.scale),
        block_table=padded["block_table"],
        actual_seq_lengths_query=padded["ends"],
        actual_seq_lengths_kv=padded["lengths"],
        query_rope=query[..., LATENT:].contiguous(),
        key_rope=cache.rope,
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
    )
    return Partial(out, unused)


def takes_index(query: Tensor, cache: KVCache, sequences: Sequences, out: Tensor, scores: Tensor | None) -> bool:
    """Whether `index` takes these operands. Its operator gives no scores from a paged cache."""
    sizes_fit = query.shape[2] == INDEX and query.shape[1] <= 64 and out.shape[1] <= MOST_SELECTED
    return type(cache) is NpuCache and sizes_fit and scores is None and not sequences.visible


def index(query: Tensor, weights: Tensor, cache: NpuCache, sequences: Sequences, out: Tensor) -> None:
    """The lightning indexer: fills `out` with each token's best positions."""
    padded = _with_padding(sequences, cache, len(query))
    positions, _ = torch.ops.npu.npu_lightning_indexer(
        *(query.contiguous(), cache.keys, weights.contiguous()),
        block_table=padded["block_table"],
        actual_seq_lengths_query=padded["ends"],
        actual_seq_lengths_key=padded["lengths"],
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=out.shape[1],
    )
    out.copy_(positions[:, 0])
