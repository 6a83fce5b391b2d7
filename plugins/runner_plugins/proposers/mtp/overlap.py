"""Running the deeper prediction layers again over the positions at which they have read drafts.

Layer k reads k tokens further ahead than the first. So its last k cache entries rest on drafts, which may be rejected.
Each step therefore starts that many positions early, from hidden states of the target that were saved for it.
"""

import numpy as np
import torch
from attrs import evolve
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies import Backend, Batch, EngineTraits, Ints, Verified, starts_of


class Overlap:
    """The target's hidden states at each request's last `width` positions."""

    def __init__(self, width: int, engine: EngineTraits, backend: Backend) -> None:
        self._width = width
        self._upload = backend.upload
        shape = engine.max_requests, width, engine.model.hidden_size
        self._saved = torch.zeros(shape, dtype=engine.model.dtype, device=backend.device)
        self._saved_lens = np.zeros(engine.max_requests, dtype=np.int64)  # counted from the end of a row

    def forget(self, row: int) -> None:
        self._saved_lens[row] = 0

    def is_full(self, rows: Ints) -> NDArray[np.bool_]:
        """Until then a request must get no drafts, or the host could not know how many of its states are saved."""
        return np.equal(self._saved_lens[rows], self._width)

    def widen(self, verified: Verified) -> tuple[Batch, Tensor]:
        """The target's batch with the saved positions before each query, and `last_kept` for it. Saves the next."""
        batch, width, upload = verified.batch, self._width, self._upload
        rows, extra = upload(batch.rows), self._saved_lens[batch.rows]
        lens = batch.query_lens + extra
        starts, request = starts_of(lens), np.arange(len(lens)).repeat(lens)
        offset = np.arange(starts[-1]) - (starts[:-1] + extra)[request]  # negative for a saved position
        # Of the two tensors that are joined, the saved states come first.
        saved_ends, query_starts = (request + 1) * width, len(lens) * width + starts_of(batch.query_lens)[request]
        source = np.where(offset < 0, saved_ends, query_starts) + offset
        hidden = torch.cat([self._saved[rows].flatten(0, 1), verified.features])[upload(source)]

        sampling = np.flatnonzero(batch.samples)
        last_kept = verified.last_kept + upload(extra.cumsum()[sampling])
        ends = upload(starts[1:] - 1).index_copy(0, upload(sampling), last_kept)
        self._saved.index_copy_(0, rows, hidden[(ends[:, None] + upload(np.arange(1 - width, 1))).clamp(min=0)])
        self._saved_lens[batch.rows] = np.minimum(lens - batch.draft_lens, width)
        offsets, bound = batch.offsets - extra, batch.positions_bound - extra
        return evolve(batch, query_lens=lens, offsets=offsets, positions_bound=bound, hidden=hidden), last_kept
