"""The sampler's kernels on Ascend. Every operator here runs on the AI Core."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from runner_backends import AcceleratorBackend
from runner_backends.npu.noise import TABLE_BYTES, TableNoise
from runner_strategies import Backend, HostChoice, kernel

# `npu_top_k_top_p` has a result, and in its workspace the sorted values, their indices, their probabilities and a
# second result. One more tensor of that size is left for the workspace of the sort itself.
BYTES_PER_LOGIT = 24


class NpuSampling(AcceleratorBackend):
    """The part of the npu backend that turns logits into tokens. It leaves masks, penalties and logprobs to torch."""

    @cached_property
    def _noise(self) -> TableNoise:
        return TableNoise(self)

    def sampling_bytes(self, rows: int, vocab_size: int) -> int:
        """Top-k and top-p need the most. The tables of noise count too."""
        return BYTES_PER_LOGIT * rows * vocab_size + TABLE_BYTES

    @kernel(Backend.sample_logits)
    def _sample_logits(self, logits: Tensor, choice: HostChoice) -> tuple[Tensor, Tensor]:
        size = logits.shape[1]
        with np.errstate(divide="ignore"):
            margins = choice.divisors * np.log(choice.min_p)[:, None]  # min-p's cutoff, below the unscaled peak
        is_drawn = (choice.temperature > 0).astype(np.float32)[:, None]
        arrays = choice.divisors, margins, choice.top_k.clip(max=size).astype(np.int32), choice.top_p, is_drawn
        noise_arrays = self._noise.operands(choice.seeds, choice.positions, size)
        divisors, below_peak, top_k, top_p, noise_weights, *noise_operands = self.upload_all(*arrays, *noise_arrays)

        if choice.min_p.any():
            peaks = logits.amax(1) if choice.peaks is None else choice.peaks
            logits.masked_fill_(logits < peaks[:, None] + below_peak, -torch.inf)
        logits.div_(divisors)
        has_top_k, has_top_p = (choice.top_k < size).any(), (choice.top_p < 1).any()
        if has_top_k or has_top_p:
            logits = torch.ops.npu.npu_top_k_top_p(logits, top_p if has_top_p else None, top_k if has_top_k else None)
        noise = self._noise.log_waits(noise_operands, choice.positions, size)
        return torch.addcmul(logits, noise, noise_weights, value=-1, out=noise).argmax(1), logits
