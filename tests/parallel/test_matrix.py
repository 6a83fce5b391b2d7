"""A slice of the matrix. `make matrix` runs all of it."""

from itertools import combinations, product

import pytest

from support.marks import slow
from support.matrix import AXES, EQUAL, cells, outcome, pairs_of

FIRST, *OTHERS = cells()[8::17]


def test_the_matrix_has_every_pair_and_triple():
    values = [[(axis, value) for value in values] for axis, values in AXES.items()]
    every_pair = {pair for two in combinations(values, 2) for pair in product(*two)}
    assert set().union(*map(pairs_of, cells())) == every_pair
    assert {tuple(cell.items())[:3] for cell in cells()} == set(product(*values[:3]))


@pytest.mark.parametrize("cell", [FIRST, *map(slow, OTHERS)], ids=lambda cell: "-".join(map(str, cell.values())))
def test_a_cell(cell):
    assert outcome(cell=cell) == EQUAL
