"""Runs the sampler's operations before any request does."""

import numpy as np
import torch

from runner_strategies import Backend, HostChoice, Lengths, TokenPenalties


def run_every_operation(backend: Backend, vocab_size: int) -> None:
    """Calls each once, on one row of logits and with every option. A kernel compiles all its variants on first use."""
    logits = torch.zeros(1, vocab_size, dtype=torch.float32, device=backend.device)
    zero, half = np.zeros(1, dtype=np.int64), np.full(1, 0.5, dtype=np.float32)
    bits, ones = np.full((1, -(-vocab_size // 8)), 0xFF, dtype=np.uint8), np.ones((4, 1), dtype=np.float32)
    first, bitmask, factors = backend.upload_all(zero, bits, ones)
    table, tokens, rejected, ranks, checks = backend.upload_all(
        *np.zeros((4, 1), np.int32), np.zeros((2, 1, 1), np.int32)
    )
    peaks, values = logits.new_empty(1), logits.new_empty(1, 1)

    backend.mask_logits(logits, first, bitmask)
    counts = torch.zeros_like(logits)
    backend.penalize_logits(logits, TokenPenalties(first, counts, first, factors, True, table[None], factors[:1]))
    backend.peaks(logits, peaks)
    choice = HostChoice(half, zero + 1, half, half, zero, Lengths(first), peaks)
    sampled, logits = backend.sample_logits(logits, choice)
    backend.verify_drafts(sampled, table, first, checks, tokens, rejected)
    backend.score_logits(logits, backend.pick(logits)[None], values, ranks, True)
