"""How long a second `runner-core generate` takes, and where the time goes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from harness import interleaved, report

HERE = Path(__file__).resolve().parent
ARGUMENTS = "generate", "Why is the sky blue?"
PACKAGE_FOLDERS = ".", "strategies", "graph", "backends", "plugins"


def _seconds(checkout, *command):
    paths = os.pathsep.join(str(checkout / folder) for folder in PACKAGE_FOLDERS)
    started = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *command, *ARGUMENTS],
        cwd=checkout,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    return time.perf_counter() - started


def total(checkout):
    return {"in all": _seconds(checkout, "-m", "runner_core")}


def breakdown(checkout):
    """Seconds by part, from one more run in which the stack is sampled."""
    with tempfile.NamedTemporaryFile("r") as file:
        seconds = _seconds(checkout, HERE / "start_sampler.py", file.name)
        parts = Counter(json.load(file))
    parts["Python's own start and exit"] = seconds - parts.total()
    return parts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another commit, with its kernels built")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = {"this checkout": HERE.parent}
    if options.against:
        checkouts[options.against.name] = options.against.resolve()
    total(HERE.parent)  # a first run also downloads the model, compiles bytecode, and fills the system's file cache
    parts = [breakdown(checkout) for checkout in checkouts.values()]
    totals = interleaved({name: partial(total, checkout) for name, checkout in checkouts.items()}, options.rounds)
    rows = [[name, *(each[name] for each in parts)] for name, _ in sum(parts, Counter()).most_common()]
    rows.append(["that run, in all", *(each.total() for each in parts)])
    rows.append([f"median of {options.rounds} runs without sampling", *(each["in all"] for each in totals.values())])
    report(f'runner-core generate "{ARGUMENTS[1]}"', ["seconds", *checkouts], rows)


if __name__ == "__main__":
    main()
