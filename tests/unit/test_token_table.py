"""The table holds what a list for each row would, in memory that follows the tokens in use."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner_backends.reference import ReferenceBackend
from runner_core.token_table import FEWEST_CELLS, TokenTable

ROWS = 5
changes = st.tuples(st.integers(0, ROWS - 1), st.sampled_from([0, 1, 300, 5000, FEWEST_CELLS // 3]))


@given(st.lists(changes, max_size=30))
def test_rows_keep_their_tokens_as_they_grow_and_move(steps):
    table, expected, random = TokenTable(ReferenceBackend(None), ROWS), {}, np.random.default_rng(0)
    for row, count in steps:
        if not count:
            table.release(row)
            expected.pop(row, None)
            continue
        old, new = expected.get(row, np.zeros(0, np.int32)), random.integers(1000, size=count, dtype=np.int32)
        table.reserve(row, len(old) + count)
        table[row, len(old) : len(old) + count] = torch.from_numpy(new)
        expected[row] = np.concatenate([old, new])

        rows, ends = np.array(list(expected)), np.array([len(tokens) - 1 for tokens in expected.values()])
        lasts = [tokens[-1] for tokens in expected.values()]
        assert table[torch.from_numpy(rows), torch.from_numpy(ends)].tolist() == lasts
        assert table.cells[table.cells_of(rows, ends)].tolist() == lasts
    for row, tokens in expected.items():
        assert np.array_equal(table[row, : len(tokens)], tokens)


def test_one_long_request_costs_the_others_nothing_and_is_given_back():
    table = TokenTable(ReferenceBackend(None), 2000)
    for row in range(2000):
        table.reserve(row, 1 << 20 if row == 7 else 20)
    assert 1 << 20 < len(table.cells) < 5 << 20
    for row in list(range(2000)) * 10:
        table.release(row)
        table.reserve(row, 20)
    assert len(table.cells) < 5 << 18
