"""From logits to tokens."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def truncate_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> None:
    """Tokens that tie with the last one kept are kept too."""
    for index in temperature.nonzero().flatten().tolist():
        row = logits[index].div_(temperature[index])
        ranked = row.sort(descending=True).values
        bar = torch.maximum(ranked[0] + min_p[index].log(), ranked[min(int(top_k[index]), len(row)) - 1])
        if top_p[index] < 1:
            ranked = ranked[ranked >= bar]
            short = ranked.double().softmax(0).cumsum(0)[:-1] < top_p[index]
            bar = ranked[short.sum()] if len(ranked) else bar
        row.masked_fill_(row < bar, -torch.inf)


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A 32-bit permutation in which every input bit reaches every output bit."""
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return (x ^ x >> 15).astype(np.uint32)


def waits(seed: int, position: int, vocab_size: int) -> Tensor:
    """An exponentially distributed number for each token."""
    low, high, where = np.array([[seed], [seed >> 32], [position]]).astype(np.uint32)
    inner = _mix(_mix(_mix(where) ^ low) ^ high)
    outer = _mix(_mix(inner) + low + np.uint32(0x9E3779B9))
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ inner) ^ outer)
    return torch.from_numpy(-np.log1p(-(bits + 0.5) / 2**32))


def pick_tokens(
    out: Tensor, logits: Tensor, temperature: Tensor | None, seeds: Tensor | None, positions: Tensor | None
) -> None:
    """A race: the token with the shortest wait for its probability wins, which draws from the softmax."""
    out.copy_(logits.argmax(-1))
    if temperature is None or seeds is None or positions is None:
        return
    for row in temperature.nonzero().flatten().tolist():
        out[row] = (logits[row] - waits(int(seeds[row]), int(positions[row]), logits.shape[1]).log()).argmax()
