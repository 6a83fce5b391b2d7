"""What the absent GPU was asked to do, and what of that would have held a step up."""

import traceback
from collections import Counter
from pathlib import Path

import torch
import triton

SKIPPED = [Path(torch.__file__).parent, Path(triton.__file__).parent]
SKIPPED += (Path(__file__).with_name(name) for name in ("ledger.py", "tensors.py", "runtime.py"))


def _caller():
    frames = (
        frame for frame in traceback.extract_stack() if not any(map(Path(frame.filename).is_relative_to, SKIPPED))
    )
    return " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in list(frames)[-3:])


class Ledger:
    def __init__(self):
        self.launches = Counter()  # by kernel, since the last `take_launches`
        self.captured = None  # the same for the graph that is being captured
        self.replayed = Counter()  # the nodes of the graphs among those launches
        self.faults = []
        self.is_serving = False
        self.is_in_step = False
        self.step = 0
        self._compiled = set()

    def launch(self, kernel):
        (self.launches if self.captured is None else self.captured)[kernel] += 1

    def take_launches(self):
        taken, self.launches, self.replayed = (self.launches, self.replayed), Counter(), Counter()
        return taken

    def wait(self, kind, what):
        """The host waits for all of the GPU's work. A capture cannot, and a step must not."""
        if self.captured is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {what}")
        if self.is_in_step:
            self.faults.append(f"{kind}: {what}, at {_caller()}")

    def compile(self, kernel, variant):
        if (kernel, variant) not in self._compiled:
            self._compiled.add((kernel, variant))
            if self.is_serving:
                self.faults.append(f"late compile: {kernel}, at {_caller()}")


LEDGER = Ledger()
