"""A batch as fused attention takes it: every token is in a request, and no request is empty."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor

from runner_backends.npu.cache import NpuCache
from runner_strategies import Sequences

MOST_PADDING = 128  # tokens in a padding request, whose keys lie in block 0
UNMASKED = {"sparse_mode": 0, "atten_mask": None}


@lru_cache(maxsize=8)  # every layer asks for the same
def _cut(
    starts: tuple[int, ...], kv_lens: tuple[int, ...], tokens: int, most: int, causal: bool
) -> tuple[list[int], list[int]]:
    """The end of each piece's query, and the number of its keys."""
    ends, lengths = [], []
    for (start, end), length in zip(pairwise(starts), kv_lens, strict=True):
        for first in range(start, end, most):
            ends.append(last := min(first + most, end))
            lengths.append(max(length - (end - last if causal else 0), 1))
    # Padding is spread over the graph's unused requests, so that a decode step has queries of one length.
    padding = tokens - starts[-1]
    count = min(padding, max(len(kv_lens) - len(ends), -(-padding // min(most, MOST_PADDING))))
    for index in range(count):
        before, after = padding * index // count, padding * (index + 1) // count
        ends.append(starts[-1] + after)
        lengths.append(after - before)
    return ends, lengths


@frozen(eq=False)
class Requests:
    """The operator's requests: each query in pieces of at most `most` tokens, and then the padding.

    CANN divides a long context between its cores only if no query is empty. So their number changes with each step.
    """

    sequences: Sequences
    tokens: int
    most: int
    causal: bool

    @property
    def capacity(self) -> int:
        """The most requests that a batch of this shape can become."""
        return min(self.tokens, len(self.sequences.block_table) - (-self.tokens // min(self.most, MOST_PADDING)))

    def block_table(self, cache: NpuCache) -> Tensor:
        """[capacity, blocks]: the row of each piece's request, and then zeros. It reads nothing on the host."""
        starts = self.sequences.query_starts.device.int()  # int64 would run on the slow AI CPU
        ends = ((starts[1:] - starts[:-1] + (self.most - 1)) // self.most).cumsum(0, dtype=torch.int32)
        owners = (torch.arange(self.capacity, dtype=torch.int32, device=ends.device)[:, None] >= ends).sum(1)
        return F.pad(cache.table(self.sequences.block_table), (0, 0, 0, 1)).index_select(0, owners)

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The operator's settings, with what this step's lengths decide. It may wait for the device."""
        sequences = self.sequences
        if sequences.visible is None:
            starts = tuple(sequences.query_starts.on_host())
            ends, lengths = _cut(starts, tuple(sequences.kv_lens.on_host()), self.tokens, self.most, self.causal)
            # CANN's decode kernel takes no mask. A capture has no tokens, and keeps it for later steps.
            if starts[-1] and len(ends) == self.tokens and "pre_tokens" not in settings:
                settings = settings | UNMASKED
        else:
            ends, lengths = list(range(1, self.tokens + 1)), [max(length, 1) for length in sequences.visible.on_host()]
        table = settings["block_table"][: len(ends)]
        return settings | {"actual_seq_lengths": ends, "actual_seq_lengths_kv": lengths, "block_table": table}
