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


def slow_but(cases, *usual):
    """These cases as parameters, of which only the `usual` ones run in every test run."""
    return [pytest.param(case, marks=() if case in usual else pytest.mark.slow) for case in cases]
