"""A vLLM worker extension that times what a decode step costs beside its kernels."""

from collections import Counter
from itertools import pairwise
from statistics import fmean, median
from time import perf_counter, thread_time

from runner_core.bridge.step.outputs import PendingOutput

STEP_HOOKS = "decoding", "split", "build_metadata", "update_graph"


class Stopwatch:
    def start_stopwatch(self):
        """Times all of the worker's calls, minus the kernels.

        It counts the processor time of the worker's thread, and so leaves out what vLLM's other threads do meanwhile.
        """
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
        for owner, name in ((self, "execute_model"), (self, "sample_tokens"), (PendingOutput, "get_output")):
            watch(owner, name, "worker")
        for name in STEP_HOOKS:
            watch(self.runner.hooks, name, "hooks", perf_counter)  # the clock of the plugins' time, subtracted below
        execute, plugins = self.execute_model, self.runner.hooks._seconds

        def lap(output):
            own, dispatch = spent["worker"] - spent["kernels"], spent["hooks"] - plugins.total()
            self._laps.append((output.total_num_scheduled_tokens, own, dispatch))
            return execute(output)

        self.execute_model = lap

    def allow_steady_decoding(self, allowed):
        self.runner._may_be_steady = allowed

    def read_stopwatch(self, requests):
        """Returns the median seconds of the steps, since the last reading, that decoded this many requests."""
        laps, self._laps = self._laps, []
        steps = [(before, after) for before, after in pairwise(laps) if before[0] == requests]
        return {name: median(b[i] - a[i] for a, b in steps) for i, name in ((1, "outside kernels"), (2, "dispatch"))}

    def watch_replays(self):
        """Notes, by the wall clock, when each decode graph's replay starts and ends."""
        self._replays = []

        def watched(shape, replay):
            def timed(*arguments):
                started, output = perf_counter(), replay(*arguments)
                self._replays.append((shape.requests, started, perf_counter()))
                return output

            return timed

        for shape, graph in self.runner.target.graphs.items():
            graph.replay = graph.replay if shape.mixed else watched(shape, graph.replay)

    def read_replays(self, requests):
        """Returns the mean seconds between and within the replays of this size since the last reading.

        It is a mean because some gaps hold vLLM's work for several steps. The first half is left out, as other
        requests' prefills may lie between its replays.
        """
        replays = [(started, ended) for size, started, ended in self._replays if size == requests]
        replays = replays[len(replays) // 2 :]
        self._replays.clear()
        gaps = [after[0] - before[1] for before, after in pairwise(replays)]
        return {"between": fmean(gaps), "within": fmean(ended - started for started, ended in replays)}
