"""Each request's sampling parameters (temperature, top-k, top-p, min-p and seed), and the draw that uses them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_core.sampling.options import SamplingOptions
from runner_strategies import Backend, Choice, Ints


class SamplingTable:
    """The sampling parameters of every row of the request state, on the host."""

    def __init__(self, backend: Backend, rows: int, vocab_size: int, seed: int) -> None:
        self._backend = backend
        self._vocab_size = vocab_size
        self._random = np.random.default_rng(seed)
        self._floats = np.zeros((3, rows), dtype=np.float32)  # temperature, top-p, min-p
        self._integers = np.zeros((2, rows), dtype=np.int64)  # top-k, seed

    def set(self, row: int, options: SamplingOptions) -> None:
        """Stores a request's parameters. A request without a seed gets one from the engine's generator."""
        seed = int(self._random.integers(1 << 63)) if options.seed is None else options.seed
        top_k = min(options.top_k, self._vocab_size) if options.top_k > 0 else self._vocab_size
        self._floats[:, row] = options.temperature, options.top_p, options.min_p
        seed_as_int64 = (seed + (1 << 63)) % (1 << 64) - (1 << 63)
        self._integers[:, row] = top_k, seed_as_int64

    def for_rows(self, rows: Ints) -> tuple[NDArray[np.float32], Ints]:
        return self._floats.take(rows, 1), self._integers.take(rows, 1)

    def choose(self, rows: Ints, logits: Tensor, positions: Tensor) -> Tensor:
        """Samples one token from each row of `logits`. Top-k, top-p and min-p mask the logits in place."""
        if not np.count_nonzero(self._floats[0][rows]):  # all are greedy
            return self._backend.pick(logits)
        (floats, integers), upload = self.for_rows(rows), self._backend.upload
        return _draw(self._backend, logits, upload(floats), upload(integers), positions)


def _draw(backend: Backend, logits: Tensor, floats: Tensor, integers: Tensor, positions: Tensor) -> Tensor:
    (temperature, top_p, min_p), (top_k, seeds) = floats.unbind(), integers.unbind()
    choice = Choice(temperature, top_k, top_p, min_p, seeds, positions)
    backend.truncate(logits, choice)
    return backend.pick(logits, choice)


class GraphDraw:
    """Samples tokens at the end of a decode graph. It needs a backend that shares the host's memory.

    The graph reads this object's arrays in place, and `arm` fills them before the pass. The same Python costs several
    times more after the pass, which evicts the interpreter from the processor's caches.
    """

    def __init__(self, backend: Backend, choices: SamplingTable, rows: int) -> None:
        self._backend = backend
        self._choices = choices
        self._floats = np.zeros((3, rows), dtype=np.float32)
        self._integers = np.zeros((2, rows), dtype=np.int64)
        self._positions = np.zeros(rows, dtype=np.int64)
        self.peaks = np.zeros(rows, dtype=np.float32)  # the largest raw logit of each row in the last pass

    def __call__(self, logits: Tensor) -> Tensor | None:
        if len(logits) > len(self._positions):  # more tokens than requests, so this graph verifies drafts
            return None
        self._backend.peaks(logits, torch.from_numpy(self.peaks[: len(logits)]))
        arrays = self._floats, self._integers, self._positions
        return _draw(self._backend, logits, *(torch.from_numpy(array[..., : len(logits)]) for array in arrays))

    def arm(self, rows: Ints, positions: Ints) -> None:
        """Sets the parameters with which the next replay samples."""
        self._floats[:, : len(rows)], self._integers[:, : len(rows)] = self._choices.for_rows(rows)
        self._positions[: len(rows)] = positions

    def disarm(self) -> None:
        """Makes the next replay leave its logits unchanged, by setting every temperature to 0."""
        self._floats.fill(0)
