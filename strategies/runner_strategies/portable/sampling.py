"""From logits to tokens.

A draw is the Gumbel-max trick: the largest `logit - log(noise)`, with exponential noise, follows the softmax. The noise
is a hash of seed, position and token, so every backend that uses it draws the same token.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies.operands import Choice

LOW_BITS = 0xFFFFFFFF
STATIC_BYTES_PER_LOGIT = 32  # the static forms hold up to four int64 temporaries of the size of the logits


def truncate_on_host(logits: Tensor, choice: Choice) -> None:
    """Masks each row's logits below its threshold. Tokens that tie with the last one kept are kept too."""
    for index in choice.temperature.nonzero().flatten().tolist():
        row = logits[index].div_(choice.temperature[index])
        ranked = row.sort(descending=True).values
        last_of_top_k = ranked[min(int(choice.top_k[index]), len(row)) - 1]
        threshold = torch.maximum(ranked[0] + choice.min_p[index].log(), last_of_top_k)
        if choice.top_p[index] < 1:
            ranked = ranked[ranked >= threshold]
            below_top_p = ranked.double().softmax(0).cumsum(0)[:-1] < choice.top_p[index]
            threshold = ranked[below_top_p.sum()] if len(ranked) else threshold
        row.masked_fill_(row < threshold, -torch.inf)


def truncate_static(logits: Tensor, choice: Choice) -> None:
    """The same for all rows at once. It avoids float64, which some devices lack."""
    is_drawn, top_p = choice.temperature[:, None] > 0, choice.top_p[:, None]
    logits.div_(torch.where(is_drawn, choice.temperature[:, None], 1))
    ranked = logits.sort(descending=True).values
    last_of_top_k = ranked.gather(1, choice.top_k[:, None].clamp(max=ranked.shape[1]) - 1)
    threshold = torch.maximum(ranked[:, :1] + choice.min_p[:, None].log(), last_of_top_k)
    below_top_p = ranked.masked_fill(ranked < threshold, -torch.inf).softmax(1).cumsum(1)[:, :-1] < top_p
    last_of_top_p = ranked.gather(1, below_top_p.sum(1, keepdim=True))
    threshold = torch.where(top_p < 1, torch.maximum(threshold, last_of_top_p), threshold)
    logits.masked_fill_(is_drawn & (logits < threshold), -torch.inf)


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A 32-bit permutation in which every input bit reaches every output bit."""
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return (x ^ x >> 15).astype(np.uint32)


def exponential_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """An exponentially distributed number for each token."""
    low, high, where = np.array([[seed], [seed >> 32], [position]]).astype(np.uint32)
    inner = _mix(_mix(_mix(where) ^ low) ^ high)
    outer = _mix(_mix(inner) + low + np.uint32(0x9E3779B9))
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ inner) ^ outer)
    return torch.from_numpy(-np.log1p(-(bits + 0.5) / 2**32))


def pick_on_host(out: Tensor, logits: Tensor, choice: Choice | None) -> None:
    """Draws in the rows that have a temperature, and takes the largest logit in the others."""
    out.copy_(logits.argmax(-1))
    if choice is None:
        return
    for row in choice.temperature.nonzero().flatten().tolist():
        noise = exponential_noise(int(choice.seeds[row]), int(choice.positions[row]), logits.shape[1])
        out[row] = (logits[row] - noise.log()).argmax()


def _mix_static(x: Tensor) -> Tensor:
    """`_mix` in int64, since torch has little arithmetic for uint32."""
    x = (x ^ x >> 16) * 0x21F0AAAD & LOW_BITS
    x = (x ^ x >> 15) * 0x735A2D97 & LOW_BITS
    return x ^ x >> 15


def pick_static(out: Tensor, logits: Tensor, choice: Choice | None) -> None:
    """The same for all rows at once, with the noise in float32."""
    if choice is not None:
        low, high = choice.seeds & LOW_BITS, choice.seeds >> 32 & LOW_BITS
        inner = _mix_static(_mix_static(_mix_static(choice.positions) ^ low) ^ high)
        outer = _mix_static(_mix_static(inner) + low + 0x9E3779B9 & LOW_BITS)
        tokens = torch.arange(logits.shape[1], device=logits.device)
        bits = _mix_static(_mix_static(tokens ^ inner[:, None]) ^ outer[:, None])
        noise = -torch.log1p(-((bits + 0.5) / 2**32).clamp(max=1 - 2**-24))
        logits = torch.where(choice.temperature[:, None] > 0, logits - noise.log(), logits)
    torch.argmax(logits, dim=1, out=out)
