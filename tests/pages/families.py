"""Runs a tiny checkpoint of every text family, and writes docs/families.md from the results.

With families as arguments it runs only those, and takes the others' results from the last run.
"""

import json
import os
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import conftest  # noqa: F401  the tests' environment, which must be set before vLLM is imported
from support.families import TRAINED, WINDOW, families
from support.forking import fork
from support.verdicts import CRASHED, LENGTHS, NEW_TOKENS, NOT_BUILT, REFUSED, RIGHT, WRONG, Verdict, verdicts

PAGE = Path(__file__).parents[2] / "docs/families.md"
RESULTS = Path(tempfile.gettempdir()) / f"runner-core-families-{os.getuid()}"
SECONDS = 300


def _in_child(family):
    with (RESULTS / f"{family}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    (RESULTS / f"{family}.json").write_text(json.dumps([asdict(verdict) for verdict in verdicts(family)]))


def run(family):
    """In a process of its own, which a crash or a hang cannot take the others with."""
    (path := RESULTS / f"{family}.json").unlink(missing_ok=True)
    child = fork(_in_child, family)
    child.join(SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    if not path.exists():
        cause = f"no result in {SECONDS} s" if child.exitcode is None else f"exit status {child.exitcode}"
        path.write_text(json.dumps([asdict(Verdict(CRASHED, cause))]))
    print(family, *(f"{v.result} {v.detail}".strip() for v in stored(family)), sep=" | ", flush=True)


def stored(family):
    return [Verdict(**verdict) for verdict in json.loads((RESULTS / f"{family}.json").read_text())]


if __name__ == "__main__":
    RESULTS.mkdir(exist_ok=True)
    for family in sys.argv[1:] or families():
        run(family)
