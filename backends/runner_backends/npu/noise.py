"""Sampling noise from tables. The hash that other backends use needs shifts, which Ascend runs on its slow AI CPU.

A draw takes the largest `logit - log(wait)`, where each token has an exponential wait. The least of B such waits is
exponential with rate B, and each other wait exceeds it by an independent exponential. So a block of B tokens gets a
row of excesses from one table, and its least wait from another. The second table is fine enough that even the
unlikeliest tokens win as often as they should.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies import Backend, Ints, Lengths

BLOCK = 128  # tokens
EXCESS_ROWS, LEAST_WAITS = 1 << 17, 1 << 21  # the tables' lengths
TABLE_BYTES = 4 * (EXCESS_ROWS * BLOCK + LEAST_WAITS)
MASKS = np.array([EXCESS_ROWS - 1, LEAST_WAITS - 1])[:, None, None]
LOG_OF_ZERO = -80.0  # finite, so that no operator meets an infinity


@cache
def _tables() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The logarithms of the excesses and of the least waits. They are the same in every process."""
    random = np.random.Generator(np.random.PCG64(0))
    excesses = random.standard_exponential((EXCESS_ROWS, BLOCK), dtype=np.float32)
    np.log(np.maximum(excesses, 1e-30, out=excesses), out=excesses)
    excesses[np.arange(EXCESS_ROWS), random.permutation(EXCESS_ROWS) % BLOCK] = LOG_OF_ZERO  # each column equally often
    quantiles = (random.permutation(LEAST_WAITS) + 0.5) / LEAST_WAITS
    return excesses, np.log(-np.log1p(-quantiles) / BLOCK).astype(np.float32)


def _coefficients(seeds: Ints) -> tuple[Ints, Ints]:
    """Two arrays of [start or stride, table, rows, 1]: the value at position 0, and what each position adds.

    Block `i` reads a table at `start + stride * i`. A stride is odd, so no two blocks of a row read the same entry. A
    start moves by an odd step, so no two positions do.
    """
    x = seeds.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)
    x = x + np.arange(1, 9, dtype=np.uint64)[:, None] * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    first, step = (x >> 32).astype(np.int64).reshape(2, 2, 2, -1, 1) & MASKS
    first[1] |= 1
    step[0] |= 1
    step[1] &= ~1
    return first, step


class TableNoise:
    """One device's tables. The host works out the indices when it knows the positions, which saves six launches."""

    def __init__(self, backend: Backend) -> None:
        self._excesses, self._least_waits = (backend.upload(table) for table in _tables())

    def operands(self, seeds: Ints, positions: Lengths, vocab_size: int) -> tuple[NDArray[np.generic], ...]:
        """The arrays that `log_waits` needs on the device."""
        (first, step), blocks = _coefficients(seeds), np.arange(-(-vocab_size // BLOCK))
        if positions.known is None:
            return first, step, blocks, MASKS
        start, stride = (first + step * positions.known[:, None]).astype(np.int32)  # only the low bits matter
        rows, waits = (start + stride * blocks.astype(np.int32)) & MASKS.astype(np.int32)
        return rows, _tables()[1].take(waits)

    def log_waits(self, operands: list[Tensor], positions: Lengths, vocab_size: int) -> Tensor:
        """[rows, vocabulary] The logarithm of each token's wait."""
        if len(operands) == 2:
            rows, least = operands
        else:
            first, step, blocks, masks = operands
            start, stride = (first + step * positions.device[:, None]).unbind()
            rows, waits = ((start + stride * blocks) & masks).unbind()
            least = self._least_waits.index_select(0, waits.flatten())
        noise = self._excesses.index_select(0, rows.flatten())
        return torch.logaddexp(noise, least.view(-1, 1), out=noise).view(len(rows), -1)[:, :vocab_size]
