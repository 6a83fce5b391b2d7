"""A slice of the matrix. `make matrix` runs all of it."""

from itertools import combinations, product

import pytest

from support.marks import slow
from support.matrix import AXES, EQUAL, cells, is_possible, outcome, pairs_of

# Recurrent layers cannot be divided by `pcp`, which another test checks.
FIRST, *OTHERS = [cell for cell in cells()[8::17] if not (cell["attention"] == "gdn" and "PCP" in cell["parallelism"])]


def test_the_matrix_has_every_pair_and_triple():
    values = [[(axis, value) for value in values] for axis, values in AXES.items()]
    every_pair = {pair for two in combinations(values, 2) for pair in product(*two) if is_possible(dict(pair))}
    assert set().union(*map(pairs_of, cells())) == every_pair
    assert {tuple(cell.items())[:3] for cell in cells()} == set(product(*values[:3]))


@pytest.mark.parametrize("cell", [FIRST, *map(slow, OTHERS)], ids=lambda cell: "-".join(map(str, cell.values())))
def test_a_cell(cell):
    assert outcome(cell=cell) == EQUAL
