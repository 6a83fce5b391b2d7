"""reference/sampling.py for all rows at once, and without float64."""

import torch
from torch import Tensor

LOW_BITS = 0xFFFFFFFF


def truncate_logits(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> None:
    draws = temperature[:, None] > 0
    logits.div_(torch.where(draws, temperature[:, None], 1))
    ranked = logits.sort(descending=True).values
    bar = torch.maximum(
        ranked[:, :1] + min_p[:, None].log(), ranked.gather(1, top_k[:, None].clamp(max=ranked.shape[1]) - 1)
    )
    short = ranked.masked_fill(ranked < bar, -torch.inf).softmax(1).cumsum(1)[:, :-1] < top_p[:, None]
    bar = torch.where(top_p[:, None] < 1, torch.maximum(bar, ranked.gather(1, short.sum(1, keepdim=True))), bar)
    logits.masked_fill_(draws & (logits < bar), -torch.inf)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x21F0AAAD & LOW_BITS
    x = (x ^ x >> 15) * 0x735A2D97 & LOW_BITS
    return x ^ x >> 15


def pick_tokens(
    out: Tensor, logits: Tensor, temperature: Tensor | None, seeds: Tensor | None, positions: Tensor | None
) -> None:
    if temperature is not None and seeds is not None and positions is not None:
        low, high = seeds & LOW_BITS, seeds >> 32 & LOW_BITS
        inner = _mix(_mix(_mix(positions) ^ low) ^ high)
        outer = _mix(_mix(inner) + low + 0x9E3779B9 & LOW_BITS)
        bits = _mix(_mix(torch.arange(logits.shape[1], device=logits.device) ^ inner[:, None]) ^ outer[:, None])
        waits = -torch.log1p(-((bits + 0.5) / 2**32).clamp(max=1 - 2**-24))
        logits = torch.where(temperature[:, None] > 0, logits - waits.log(), logits)
    torch.argmax(logits, dim=1, out=out)
