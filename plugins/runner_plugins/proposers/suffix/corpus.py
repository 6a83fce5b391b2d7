"""The answers of finished requests, kept apart by cache salt, within a limit of size."""

from collections import deque
from collections.abc import Sequence

from runner_plugins.proposers.text_index import SEPARATOR, SMALLEST_CAPACITY, TextIndex

SEGMENTS = 4  # a salt's text fills the limit in at least this many indices, so only a part is forgotten at once


class Corpus:
    """Indices whose capacities add up to at most `limit` tokens. The oldest index is dropped first."""

    def __init__(self, limit: int, key_lengths: Sequence[int]) -> None:
        self.capacity = 0
        self._limit = limit
        self._key_lengths = key_lengths
        rounded_down = (1 << limit.bit_length()) // 2  # to a power of two, as an index's capacity is
        self._segment_len = max(rounded_down // SEGMENTS, SMALLEST_CAPACITY)
        self._by_salt: dict[bytes, deque[TextIndex]] = {}  # the newest first
        self._salts_by_age: deque[bytes] = deque()  # one for each index

    def of(self, salt: bytes) -> Sequence[TextIndex]:
        return self._by_salt.get(salt, ())

    def add(self, salt: bytes, tokens: Sequence[int]) -> None:
        """Of a text that is longer than one index, only the end is kept."""
        tokens = [*tokens[1 - self._segment_len :], SEPARATOR]
        segments = self._by_salt.setdefault(salt, deque())
        if not segments or len(segments[0]) + len(tokens) > self._segment_len:
            segments.appendleft(TextIndex(self._key_lengths))
            self._salts_by_age.append(salt)
        else:
            self.capacity -= segments[0].capacity
        segments[0].extend(tokens)
        self.capacity += segments[0].capacity
        while self.capacity > self._limit:
            oldest = self._salts_by_age.popleft()
            self.capacity -= self._by_salt[oldest].pop().capacity
            if not self._by_salt[oldest]:
                del self._by_salt[oldest]
