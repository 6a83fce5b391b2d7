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
from support.verdicts import (
    CRASHED,
    LENGTHS,
    NEW_TOKENS,
    NOT_BUILT,
    REFUSED,
    RIGHT,
    TOLERANCE,
    WRONG,
    Verdict,
    verdicts,
)

PAGE = Path(__file__).parents[2] / "docs/families.md"
RESULTS = Path(tempfile.gettempdir()) / f"runner-core-families-{os.getuid()}"
SECONDS = 300
NOTES = {
    "cohere2": "Stock vLLM adds a token to the window on purpose. We follow transformers.",
    "cohere2_moe": "The same.",
    "dory": "transformers saves another layout than that of published checkpoints, which vLLM's class reads.",
    "nemotron_h": "Run without a `sliding_window`, which vLLM follows and transformers ignores.",
}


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


def cell(verdict):
    detail = verdict.detail.removeprefix("runner-core does not support ").replace("|", "/")
    return f"{verdict.result}: {detail}" if detail else verdict.result


def row(family):
    plain, *stretched = stored(family)
    callbacks = "" if plain.callbacks is None else str(plain.callbacks)
    results = cell(plain), cell(stretched[0]) if stretched else ""
    cells = f"`{family}`", plain.code, callbacks, *results, NOTES.get(family, "")
    return f"| {' | '.join(cells)} |"


def page():
    counts = Counter(stored(family)[0].result for family in families())
    built = counts.total() - counts[NOT_BUILT]
    native = sum(stored(family)[0].callbacks == 0 for family in families())
    rows = "\n".join(map(row, families()))
    return f"""# Model families

`make families` writes this page. It builds a tiny checkpoint of every text architecture that both
vLLM {version("vllm")} and transformers {version("transformers")} have, with random weights and no neutral norm or bias.
Each runs on `cpu` in float32.

Prompts have {LENGTHS[0]} and {LENGTHS[1]} tokens, and {NEW_TOKENS} more are decoded. That is past the windows and
chunks, which have {WINDOW}. A second checkpoint has its rope stretched from a trained length of {TRAINED}.
*Right* means that the prompt's logprobs, and those of the whole vocabulary for each new token, are within {TOLERANCE}
of transformers'. *Code* says [whose class ran](models.md#which-class-runs-a-checkpoint).
*Callbacks* is the most [Python nodes](models.md#plain-torch) in one graph, for a model of about four layers.

Of {counts.total()} families, {built} could be built. **{counts[RIGHT]} are right ({counts[RIGHT] / built:.1%})**,
{counts[REFUSED]} are refused, {counts[WRONG]} are wrong and {counts[CRASHED]} crash.
{native} run without a callback.

| Model type | Code | Callbacks | Result | With a stretched rope | Note |
|---|---|---|---|---|---|
{rows}
"""


if __name__ == "__main__":
    RESULTS.mkdir(exist_ok=True)
    for family in sys.argv[1:] or families():
        run(family)
    PAGE.write_text(page())
    if failed := [family for family in families() if {v.result for v in stored(family)} & {WRONG, CRASHED}]:
        sys.exit(f"wrong or crashed: {', '.join(failed)}")
