"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values):
    """A case that `make test-slow` runs, and `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def few_schedules_then_all(test):
    """For a test of the conformance kit: `make test` runs a schedule for each family, and the slow run all."""
    from runner_core import conformance

    counts = [len(conformance.FAMILIES), slow(conformance.SCHEDULES)]
    return pytest.mark.usefixtures("schedules")(pytest.mark.parametrize("schedules", counts, indirect=True)(test))
