import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner_plugins.proposers.suffix import most_common_path
from runner_plugins.proposers.suffix.corpus import Corpus
from runner_plugins.proposers.text_index import MOST_CANDIDATES, TextIndex, doubling_lengths


def indexed(tokens, key_lengths, piece):
    text = TextIndex(key_lengths)
    for start in range(0, len(tokens), piece):
        text.extend(tokens[start : start + piece])
    return text


def plain_search(tokens, shortest, longest):
    for length in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        if ends := [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]:
            return length, ends[::-1]
    return 0, []


@given(st.integers(0, 999), st.integers(1, 700), st.integers(2, 4), st.integers(0, 9), st.sampled_from([1, 7, 40, 999]))
def test_against_a_plain_search(seed, length, shortest, extra, piece):
    """Eight tokens make matches common, and yet none has more occurrences than a lookup compares."""
    tokens = random.Random(seed).choices([0, 1, 2, 3, 1 << 8, 1 << 16, 70_000, 200_000], k=length)
    tokens += tokens[: seed % 12]
    text, longest = indexed(tokens, doubling_lengths(shortest, shortest + extra), piece), shortest + extra
    assert text.longest_matches(tokens[-longest:]) == plain_search(tokens, shortest, longest)


def test_a_continuation_loops_at_the_end_and_stops_at_another_text():
    text = indexed([1, 2, -1, 3, 4], [1], 9)
    assert (text.continuation(0, 4), text.continuation(3, 5)) == ([1, 2], [3, 4, 3, 4, 3])
    assert text.longest_matches([2]) == (0, [])


class CountedReads(array):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("kinds", [1, 4, 50_000], ids=["one-token", "repetitive", "random"])
def test_a_step_reads_no_more_of_a_long_text(kinds):
    tokens = random.Random(0).choices(range(kinds), k=128_000)
    text = indexed(tokens, doubling_lengths(3, 6), len(tokens))
    text.tokens = CountedReads("i", text.tokens)
    text.extend(tokens[:6])
    length, positions = text.longest_matches(tokens[:6])
    assert (length, (tokens + tokens[:6])[positions[0] - 6 : positions[0]]) == (6, tokens[:6])
    assert 0 < text.tokens.reads <= 6 * 6 + 2 * MOST_CANDIDATES * 7


@pytest.mark.parametrize(
    ("continuations", "least", "path"),
    [
        ([[1, 2, 3], [4, 5], [4, 6, 7], [4, 6, 8]], 0.1, [4, 6, 7]),
        ([[1, 2, 3], [4, 5], [4, 6, 7], [4, 6, 8]], 0.3, [4, 6]),
        ([[1], [2, 3]], 0.1, [1]),
        ([[], [2, 3]], 0.1, [2, 3]),
        ([], 0.1, []),
    ],
)
def test_the_most_common_continuation_wins(continuations, least, path):
    assert most_common_path(continuations, least) == path


@given(st.sampled_from([0, 100, 256, 3000, 4096]), st.lists(st.tuples(st.integers(0, 9), st.integers(3, 1500))))
def test_the_corpus_keeps_its_limit_and_its_salts_apart(limit, texts):
    corpus, salts = Corpus(limit, [2]), [bytes([salt]) for salt in range(10)]
    for salt, length in texts:
        corpus.add(salts[salt], [salt] * length)
        assert sum(text.capacity for each in salts for text in corpus.of(each)) == corpus.capacity <= limit
        assert any(text.longest_matches([salt] * 2)[0] for text in corpus.of(salts[salt])) == (limit >= 256)
    for salt in range(10):
        assert {token for text in corpus.of(salts[salt]) for token in text.tokens} <= {salt, -1}


def test_the_corpus_forgets_its_oldest_part_first():
    corpus = Corpus(4096, [2])
    for token in range(100):
        corpus.add(b"", [token] * 99)
    kept = {token for text in corpus.of(b"") for token in text.tokens} - {-1}
    assert kept == set(range(60, 100))
