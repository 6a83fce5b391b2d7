import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner_plugins.proposers.ngram import continuation

# Tokens whose bytes also line up across token boundaries.
TOKENS = st.sampled_from([0, 1, 1 << 8, 1 << 16, (1 << 16) + 1])


@given(st.lists(TOKENS, min_size=1, max_size=40), st.integers(1, 3), st.integers(0, 3), st.integers(1, 8))
def test_against_a_plain_search(history, shortest, extra, count):
    expected = []
    for length in range(shortest, shortest + extra + 1):
        for end in range(length, len(history)):
            if history[end - length : end] == history[-length:]:
                expected = (history[end:] * count)[:count]
    assert continuation(np.array(history, dtype=np.int32), shortest, shortest + extra, count).tolist() == expected
