"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values):
    """A case that `make test-slow` runs, and `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)
