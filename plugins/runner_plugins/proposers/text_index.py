"""Finding where a text's last tokens occurred before, in a time that does not depend on the text's length.

It uses hash chains, as zlib does: each position is linked to the one before it whose preceding tokens hash alike.
"""

from array import array
from collections.abc import Sequence

import numpy as np

SEPARATOR = -1  # between texts that share an index; nothing continues across it
MOST_CANDIDATES = 32  # of the latest occurrences that a lookup compares
SMALLEST_CAPACITY = 256
FEW_TOKENS = 32  # up to this many are indexed faster by plain Python than by NumPy
MULTIPLIER, MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1  # Fibonacci hashing, in 64 bits


def doubling_lengths(shortest: int, longest: int) -> list[int]:
    """Key lengths for matches in this range. A match between two of them is found by extending the shorter key."""
    return [shortest << doublings for doublings in range((longest // shortest).bit_length())]


class TextIndex:
    """Tokens, and for each key length the chains of the positions that follow such a key.

    A position of 0 ends a chain. The tables take 8 bytes for each key length and each token of `capacity`.
    """

    def __init__(self, key_lengths: Sequence[int]) -> None:
        self.tokens = array("i")
        self._key_lengths = key_lengths
        self._allocate(SMALLEST_CAPACITY)

    def __len__(self) -> int:
        return len(self.tokens)

    def _allocate(self, capacity: int) -> None:
        self.capacity = capacity
        self._shift = 65 - capacity.bit_length()  # a hash's highest bits are its best
        # By key length: the latest position in each bucket, and the position before each in its bucket.
        self._chains = {
            length: (array("i", [0]) * capacity, array("i", [0]) * capacity) for length in self._key_lengths
        }

    def extend(self, tokens: Sequence[int]) -> None:
        first = len(self)
        self.tokens.extend(tokens)
        if len(self) > self.capacity:
            first = 0
            self._allocate(1 << (len(self) - 1).bit_length())
        if len(self) - first > FEW_TOKENS:
            self._link_all(first)
            return
        for position in range(first, len(self)):
            for length, bucket in self._buckets(self.tokens, position):
                latest, earlier = self._chains[length]
                earlier[position], latest[bucket] = latest[bucket], position

    def _buckets(self, tokens: Sequence[int], end: int) -> list[tuple[int, int]]:
        """The length and bucket of each key that ends before `end`."""
        found, value = [], 0
        for length in range(1, min(self._key_lengths[-1], end) + 1):
            value = (value + tokens[end - length] + 2) * MULTIPLIER & MASK
            if length in self._chains:
                found.append((length, value >> self._shift))
        return found

    def _link_all(self, first: int) -> None:
        """Does what `extend`'s loop would, for all positions from `first` on at once."""
        tokens, positions = np.frombuffer(self.tokens, np.int32), np.arange(first, len(self))
        values = np.zeros(len(positions), dtype=np.uint64)
        for length in range(1, min(self._key_lengths[-1], len(self) - 1) + 1):
            if positions[0] < length:
                positions, values = positions[1:], values[1:]
            values += (tokens[positions[0] - length : -length] + 2).astype(np.uint64)
            values *= np.uint64(MULTIPLIER)
            if length in self._chains:
                latest, earlier = (np.frombuffer(table, np.int32) for table in self._chains[length])
                pairs = np.sort((values >> np.uint64(self._shift)).astype(np.int64) << 32 | positions)
                buckets, members = pairs >> 32, pairs & 0xFFFFFFFF
                is_last = np.append(buckets[:-1] != buckets[1:], True)
                earlier[members] = np.where(np.roll(is_last, 1), latest[buckets], np.roll(members, 1))
                latest[buckets[is_last]] = members[is_last]

    def longest_matches(self, suffix: Sequence[int]) -> tuple[int, list[int]]:
        """How many of the last tokens of `suffix` occur here, and the position after each such match, latest first."""
        for key_length, bucket in reversed(self._buckets(suffix, len(suffix))):
            latest, earlier = self._chains[key_length]
            best, found, position = key_length, list[int](), latest[bucket]
            for _ in range(MOST_CANDIDATES):
                if not position:
                    break
                if (length := self._match_length(suffix, position)) > best:
                    best, found = length, []
                if length == best:
                    found.append(position)
                position = earlier[position]
            if found:
                return best, found
        return 0, []

    def _match_length(self, suffix: Sequence[int], position: int) -> int:
        tokens, length = self.tokens, 0
        most = 0 if tokens[position] == SEPARATOR else min(len(suffix), position)
        while length < most and tokens[position - 1 - length] == suffix[-1 - length]:
            length += 1
        return length

    def continuation(self, position: int, count: int) -> list[int]:
        """Up to `count` tokens from `position` on. Those that reach the end of the text are repeated, as in a loop."""
        tokens = self.tokens[position : position + count].tolist()
        return tokens[: tokens.index(SEPARATOR)] if SEPARATOR in tokens else (tokens * count)[:count]
