"""The sampler's operator, as CANN documents `aclnnApplyTopKTopP`."""

import torch


def npu_top_k_top_p(logits, p=None, k=None):
    assert logits.dim() == 2
    assert p is not None or k is not None
    ranked, order = logits.sort(stable=True)
    size = logits.shape[1]
    if k is not None:
        assert (k.dtype, k.shape) == (torch.int32, logits.shape[:1])
        last = ranked.gather(1, torch.where((k > 0) & (k < size), size - k, 0).long()[:, None])
        ranked = ranked.masked_fill(ranked < last, -torch.inf)
    if p is not None:
        assert (p.dtype, p.shape) == (logits.dtype, logits.shape[:1])
        dropped = ranked.softmax(1).cumsum(1) <= 1 - p[:, None]
        dropped[:, -1] = False
        ranked = ranked.masked_fill(dropped, -torch.inf)
    return torch.empty_like(logits).scatter_(1, order, ranked)
