"""The indexer and sparse attention. Their operators read lengths on the device, so a graph needs no update for them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_backends.npu.attention import LATENT, is_latent
from runner_backends.npu.cache import NpuCache
from runner_backends.npu.memo import PassMemo
from runner_strategies import KVCache, Partial, Scoring, Sequences

INDEX_SIZE, MOST_INDEX_HEADS, MOST_SELECTED = 128, 64, 2048


def _requests(memo: PassMemo, cache: NpuCache, sequences: Sequences, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The block table, the queries' ends and the lengths. Every token must be in a request, so padding is one more."""

    def make() -> tuple[Tensor, Tensor, Tensor]:
        return (
            F.pad(cache.table(sequences.block_table), (0, 0, 0, 1)),
            F.pad(sequences.query_starts.device[1:].int(), (0, 1), value=tokens),
            F.pad(sequences.kv_lens.device.int(), (0, 1)),
        )

    return memo.get(cache, sequences, ("sparse", cache.stride, tokens), make)


def takes_attention(query: Tensor, cache: KVCache, sequences: Sequences, selected: Tensor | None) -> bool:
    """Whether `attend` takes these operands. Its operator gives no log-sum-exp from a paged cache."""
    if type(cache) is not NpuCache or selected is None:
        return False
    return is_latent(query, cache) and query.shape[1].bit_count() == 1 and not cache.is_nz and not sequences.visible


def attend(
    memo: PassMemo, query: Tensor, cache: NpuCache, sequences: Sequences, scoring: Scoring, selected: Tensor
) -> Partial:
    """Latent attention over the positions that are selected for each token."""
    table, ends, lengths = _requests(memo, cache, sequences, len(query))
    out, _, unused = torch.ops.npu.npu_sparse_flash_attention(
        *(query[..., :LATENT].contiguous(), cache.keys, cache.values, selected[:, None].contiguous(), scoring.scale),
        block_table=table,
        actual_seq_lengths_query=ends,
        actual_seq_lengths_kv=lengths,
        query_rope=query[..., LATENT:].contiguous(),
        key_rope=cache.rope,
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
    )
    return Partial(out, unused)


def takes_index(query: Tensor, cache: KVCache, sequences: Sequences, out: Tensor, scores: Tensor | None) -> bool:
    """Whether `index` takes these operands. Its operator gives no scores from a paged cache."""
    sizes_fit = query.shape[2] == INDEX_SIZE and query.shape[1] <= MOST_INDEX_HEADS and out.shape[1] <= MOST_SELECTED
    return type(cache) is NpuCache and sizes_fit and scores is None and not sequences.visible


def index(memo: PassMemo, query: Tensor, weights: Tensor, cache: NpuCache, sequences: Sequences, out: Tensor) -> None:
    """The lightning indexer: fills `out` with each token's best positions."""
    table, ends, lengths = _requests(memo, cache, sequences, len(query))
    positions, _ = torch.ops.npu.npu_lightning_indexer(
        *(query.contiguous(), cache.keys, weights.contiguous()),
        block_table=table,
        actual_seq_lengths_query=ends,
        actual_seq_lengths_key=lengths,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=out.shape[1],
    )
    out.copy_(positions[:, 0])
