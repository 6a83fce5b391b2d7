"""The indexer of sparse attention, which selects each token's best keys. Among equal scores the earlier key wins."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_strategies.batch import Sequences
from runner_strategies.operands import KVCache
from runner_strategies.portable.cache import TokenView, read_span


def select_on_host(
    out: Tensor, scores: Tensor | None, query: Tensor, weights: Tensor, cache: KVCache, sequences: Sequences
) -> None:
    """One token at a time. Positions come in rising order."""
    out.fill_(-1)
    if scores is not None:
        scores.fill_(-torch.inf)
    starts = sequences.query_starts.device.tolist()
    for request, length in enumerate(sequences.kv_lens.device.tolist()):
        keys = read_span(cache, sequences.block_table[request], 0, length)[0][:, 0].float()
        for token in range(starts[request], starts[request + 1]):
            if sequences.visible is None:
                visible_len = length - (starts[request + 1] - token - 1)
            else:
                visible_len = min(int(sequences.visible.device[token]), length)
            row = weights[token].float() @ torch.relu(query[token].float() @ keys[:visible_len].T)
            best = row.argsort(descending=True, stable=True)[: out.shape[1]].sort().values
            out[token, : len(best)] = best
            if scores is not None:
                scores[token, : len(best)] = row[best]


def select_static(
    out: Tensor, scores: Tensor | None, query: Tensor, weights: Tensor, cache: KVCache, sequences: Sequences
) -> None:
    """Scores every position that the block table has room for. Positions come best first."""
    view, count = TokenView.of(cache, sequences, len(query)), out.shape[1]
    positions = view.all_positions()
    chunks = [
        ((query.float() @ keys[:, :, 0].float().mT).relu() * weights[..., None]).sum(1)
        for _, keys, _ in view.gather_in_chunks(positions)
    ]
    rows = torch.cat(chunks, dim=1).masked_fill(positions >= view.visible_lens[:, None], -torch.inf)
    rows = F.pad(rows, (0, count), value=-torch.inf)  # the table may have fewer than `count` positions
    best_scores, best = (tensor[:, :count] for tensor in rows.sort(descending=True, stable=True))
    out.copy_(torch.where(best_scores == -torch.inf, -1, best))
    if scores is not None:
        scores.copy_(best_scores)
