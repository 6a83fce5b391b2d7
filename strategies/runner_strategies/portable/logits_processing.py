"""Masks, penalties and logprobs.

A static form handles all rows at once, so its launches do not grow with the batch. A host form takes a few rows at a
time, so its temporaries stay small.
"""

import numpy as np
import torch
from torch import Tensor

from runner_strategies.sampling import TokenPenalties

SLICE_BYTES = 2 << 20  # of the logits that a host scores at once

# [256, 8] What each byte of a bitmask adds to its eight tokens' logits.
BYTE_MASKS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


def mask_on_host(logits: Tensor, indices: Tensor, bitmask: Tensor) -> None:
    for index, bits in zip(indices.tolist(), bitmask.numpy(), strict=True):
        forbidden = np.unpackbits(~bits, count=logits.shape[1], bitorder="little").view(np.bool_)
        logits[index].masked_fill_(torch.from_numpy(forbidden), -torch.inf)


def mask_static(logits: Tensor, indices: Tensor, bitmask: Tensor, byte_masks: Tensor) -> None:
    """It looks the bytes up, because some devices are slow at shifts."""
    masks = byte_masks.index_select(0, bitmask.flatten().int()).view(len(bitmask), -1)
    logits.index_add_(0, indices, masks[:, : logits.shape[1]])


def _penalize(logits: Tensor, counts: Tensor, factors: Tensor, repetition: bool) -> None:
    penalty, reciprocal, frequency, presence = factors.unbind()
    if repetition:
        logits.mul_(torch.where(logits > 0, reciprocal, penalty).masked_fill_(counts == 0, 1))
    logits.addcmul_(counts, frequency, value=-1).addcmul_(counts.clamp(max=1), presence, value=-1)


def penalize_on_host(logits: Tensor, penalties: TokenPenalties) -> None:
    for at, (index, row) in enumerate(zip(penalties.indices.tolist(), penalties.rows.tolist(), strict=True)):
        counts, factors = penalties.counts[row], penalties.factors[:, at]
        if penalties.drafts.shape[1]:
            counts = counts.index_add(0, penalties.drafts[at], penalties.draft_counts[at])
        _penalize(logits[index], counts, factors, factors[0].item() != 1)


def penalize_static(logits: Tensor, penalties: TokenPenalties) -> None:
    counts = penalties.counts.index_select(0, penalties.rows)
    if penalties.drafts.shape[1]:
        counts.scatter_add_(1, penalties.drafts.long(), penalties.draft_counts)
    chosen = logits if len(counts) == len(logits) else logits.index_select(0, penalties.indices)
    _penalize(chosen, counts, penalties.factors[..., None], penalties.repetition)
    if chosen is not logits:
        logits.index_copy_(0, penalties.indices, chosen)


def score_static(logits: Tensor, ids: Tensor, values: Tensor, ranks: Tensor, normalize: bool) -> None:
    torch.gather(logits, 1, ids, out=values)
    torch.sum(logits >= values[:, :1], 1, dtype=torch.int32, out=ranks)
    if normalize:
        values.sub_(logits.logsumexp(1, keepdim=True))


def score_on_host(logits: Tensor, ids: Tensor, values: Tensor, ranks: Tensor, normalize: bool) -> None:
    step = max(1, SLICE_BYTES // (4 * logits.shape[1]))
    for first in range(0, len(logits), step):
        rows = slice(first, first + step)
        score_static(logits[rows], ids[rows], values[rows], ranks[rows], normalize)
