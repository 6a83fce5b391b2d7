"""How each request chooses its tokens: temperature, truncation and seed."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_core.sampling.options import SamplingOptions
from runner_strategies import Backend, Choice, Ints


class Choices:
    def __init__(self, backend: Backend, rows: int, vocab_size: int, seed: int) -> None:
        self._backend = backend
        self._vocab_size = vocab_size
        self._random = np.random.default_rng(seed)
        self._reals = np.zeros((3, rows), dtype=np.float32)  # temperature, top-p, min-p
        self._integers = np.zeros((2, rows), dtype=np.int64)  # top-k, seed

    def set(self, row: int, options: SamplingOptions) -> None:
        seed = int(self._random.integers(1 << 63)) if options.seed is None else options.seed
        top_k = min(options.top_k, self._vocab_size) if options.top_k > 0 else self._vocab_size
        self._reals[:, row] = options.temperature, options.top_p, options.min_p
        self._integers[:, row] = top_k, (seed + (1 << 63)) % (1 << 64) - (1 << 63)

    def of(self, rows: Ints) -> tuple[NDArray[np.float32], Ints]:
        return self._reals.take(rows, 1), self._integers.take(rows, 1)

    def choose(self, rows: Ints, logits: Tensor, positions: Tensor) -> Tensor:
        """Truncates the logits in place as each row's request asks, and draws."""
        if not np.count_nonzero(self._reals[0][rows]):
            return self._backend.pick(logits)
        (reals, integers), upload = self.of(rows), self._backend.upload
        return _draw(self._backend, logits, upload(reals), upload(integers), positions)


def _draw(backend: Backend, logits: Tensor, reals: Tensor, integers: Tensor, positions: Tensor) -> Tensor:
    (temperature, top_p, min_p), (top_k, seeds) = reals.unbind(), integers.unbind()
    choice = Choice(temperature, top_k, top_p, min_p, seeds, positions)
    backend.truncate(logits, choice)
    return backend.pick(logits, choice)


class GraphDraw:
    """The draw that ends a decode graph, on a backend that reads the host's arrays where they lie.

    A pass pushes Python out of the processor's caches, so what is arranged before it costs a fraction.
    """

    def __init__(self, backend: Backend, choices: Choices, rows: int) -> None:
        self._backend = backend
        self._choices = choices
        self._reals = np.zeros((3, rows), dtype=np.float32)
        self._integers = np.zeros((2, rows), dtype=np.int64)
        self._positions = np.zeros(rows, dtype=np.int64)
        self.peaks = np.zeros(rows, dtype=np.float32)  # of the last pass's logits, as the model gave them

    def __call__(self, logits: Tensor) -> Tensor | None:
        if len(logits) > len(self._positions):  # a graph for drafts
            return None
        self._backend.peaks(logits, torch.from_numpy(self.peaks[: len(logits)]))
        arrays = self._reals, self._integers, self._positions
        return _draw(self._backend, logits, *(torch.from_numpy(array[..., : len(logits)]) for array in arrays))

    def arm(self, rows: Ints, positions: Ints) -> None:
        self._reals[:, : len(rows)], self._integers[:, : len(rows)] = self._choices.of(rows)
        self._positions[: len(rows)] = positions

    def disarm(self) -> None:
        """Without a temperature, a row's logits stay as they are."""
        self._reals.fill(0)
