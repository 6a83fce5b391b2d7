"""Measures this machine's memory bandwidth and peak arithmetic rate, with limits.c."""

import os
from functools import cache
from pathlib import Path

from harness import CACHE, run


@cache
def _program():
    CACHE.mkdir(parents=True, exist_ok=True)
    flags = "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"
    run(os.environ.get("CC", "cc"), *flags, Path(__file__).with_suffix(".c"), "-o", CACHE / "limits")
    return CACHE / "limits"


def measure():
    return dict(zip(("GB/s", "GFLOP/s"), map(float, run(_program()).split()), strict=True))
