"""A vLLM worker extension that times a step's overhead: all of the worker's calls, minus the kernels.

It counts the processor time of the worker's thread, and so leaves out what vLLM's other threads do meanwhile.
"""

from collections import Counter
from itertools import pairwise
from statistics import median
from time import perf_counter, thread_time

import torch

from runner_core.bridge.step.outputs import PendingOutput

STEP_HOOKS = "decoding", "split", "build_metadata", "update_graph"


class Stopwatch:
    def start_stopwatch(self):
        spent, self._laps = Counter(), []

        def watch(owner, name, account, clock=thread_time):
            function = getattr(owner, name)

            def timed(*arguments):
                started = clock()
                result = function(*arguments)
                spent[account] += clock() - started
                return result

            setattr(owner, name, timed)

        watch(self.selection.backend.library._library, "run", "kernels")
        with torch.inference_mode():
            self.runner.warm_up()  # capture the graphs again, so that they call the timed function
        for owner, name in ((self, "execute_model"), (self, "sample_tokens"), (PendingOutput, "get_output")):
            watch(owner, name, "worker")
        for name in STEP_HOOKS:
            watch(
                self.runner.hooks, name, "hooks", perf_counter
            )  # the plugins' time, subtracted below, uses this clock
        execute, plugins = self.execute_model, self.runner.hooks._seconds

        def lap(output):
            self._laps.append(
                (
                    output.total_num_scheduled_tokens,
                    spent["worker"] - spent["kernels"],
                    spent["hooks"] - plugins.total(),
                )
            )
            return execute(output)

        self.execute_model = lap

    def read_stopwatch(self, requests):
        """Returns the median seconds of the steps, since the last reading, that decoded this many requests."""
        laps, self._laps = self._laps, []
        steps = [(before, after) for before, after in pairwise(laps) if before[0] == requests]
        return {name: median(b[i] - a[i] for a, b in steps) for i, name in ((1, "outside kernels"), (2, "dispatch"))}
