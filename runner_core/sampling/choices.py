"""Each request's sampling parameters (temperature, top-k, top-p, min-p and seed), and the draw that uses them."""

from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_core.sampling.options import SamplingOptions
from runner_strategies import Backend, Choice, HostChoice, Ints, Lengths


class SamplingTable:
    """The sampling parameters of every row of the request state, on the host."""

    def __init__(self, backend: Backend, rows: int, vocab_size: int, seed: int) -> None:
        self._backend = backend
        self._vocab_size = vocab_size
        self._random = np.random.default_rng(seed)
        self._floats = np.zeros((3, rows), dtype=np.float32)  # temperature, top-p, min-p
        self._integers = np.zeros((2, rows), dtype=np.int64)  # top-k, seed
        self.changes = 0  # how often a row has been set

    def set(self, row: int, options: SamplingOptions) -> None:
        """Stores a request's parameters. A request without a seed gets one from the engine's generator."""
        seed = int(self._random.integers(1 << 63)) if options.seed is None else options.seed
        top_k = min(options.top_k, self._vocab_size) if options.top_k > 0 else self._vocab_size
        self._floats[:, row] = options.temperature, options.top_p, options.min_p
        if not self._floats[0, row]:  # a greedy row must not make the batch sort
            self._floats[1:, row], top_k = (1, 0), self._vocab_size
        seed_as_int64 = (seed + (1 << 63)) % (1 << 64) - (1 << 63)
        self._integers[:, row] = top_k, seed_as_int64
        self.changes += 1

    def for_rows(self, rows: Ints | list[int]) -> tuple[NDArray[np.float32], Ints]:
        return self._floats.take(rows, 1), self._integers.take(rows, 1)

    def sample(self, rows: Ints, logits: Tensor, positions: Lengths, peaks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns a token for each row of `logits`, which it may change, and the logits as they were truncated."""
        if not np.count_nonzero(self._floats[0][rows]):  # all are greedy
            return self._backend.pick(logits), logits
        (temperature, top_p, min_p), (top_k, seeds) = self.for_rows(rows)
        choice = HostChoice(temperature, top_k, top_p, min_p, seeds, positions, peaks)
        return self._backend.sample_logits(logits, choice)

    def choose(self, rows: Ints, logits: Tensor, positions: Tensor) -> Tensor:
        """`sample` for a drafter, which needs only the tokens."""
        return self.sample(rows, logits, Lengths(positions), None)[0]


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
        self._peaks = np.zeros(rows, dtype=np.float32)  # the largest raw logit of each row in the last pass
        self._peak_of, self._position_of = self._peaks.data, self._positions.data
        self._armed_for: tuple[list[int], int] | None = None  # the rows, and the table's `changes` at that time
        self._last_read: tuple[Tensor, memoryview] | None = None

    def __call__(self, logits: Tensor) -> Tensor | None:
        if len(logits) > len(self._positions):  # more tokens than requests, so this graph verifies drafts
            return None
        self._backend.peaks(logits, torch.from_numpy(self._peaks[: len(logits)]))
        arrays = *self._floats, *self._integers, self._positions
        temperature, top_p, min_p, top_k, seeds, positions = (torch.from_numpy(row[: len(logits)]) for row in arrays)
        choice = Choice(temperature, top_k, top_p, min_p, seeds, positions)
        self._backend.truncate(logits, choice)
        return self._backend.pick(logits, choice)

    def arm(self, rows: list[int], positions: list[int]) -> None:
        """Sets the parameters with which the next replay samples, for the tokens that follow `positions`."""
        if (wanted := (rows, self._choices.changes)) != self._armed_for:
            self._floats[:, : len(rows)], self._integers[:, : len(rows)] = self._choices.for_rows(rows)
            self._armed_for = wanted
        for index, position in enumerate(positions):
            self._position_of[index] = position + 1

    def read(self, tokens: Tensor) -> tuple[list[int], list[float]]:
        """Returns the tokens of a replay, and each one's peak. The same graph gives the same tensor again."""
        if self._last_read is None or self._last_read[0] is not tokens:
            self._last_read = tokens, tokens.numpy().data
        drawn = self._last_read[1].tolist()
        return drawn, cast("list[float]", self._peak_of[: len(drawn)].tolist())

    def disarm(self) -> None:
        """Makes the next replay leave its logits unchanged, by setting every temperature to 0."""
        self._floats.fill(0)
        self._armed_for = None
