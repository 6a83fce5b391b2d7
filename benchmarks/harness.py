"""Compares engines side by side. Each one waits in its own process while the others take their turn."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import cpuinfo
import psutil
from tabulate import tabulate

import runner_core

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "runner-core"
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
CORES = len(os.sched_getaffinity(0))
MACHINE = f"{CORES} cores of {cpuinfo.get_cpu_info()['brand_raw']}"
US = "runner-core"
SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# These config overrides leave SmolLM2 with almost no weights.
NEXT_TO_NOTHING = {"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 16, "head_dim": 2}


def run(*command, env=None):
    return subprocess.run(list(map(str, command)), env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def short_name(model):
    return Path(model).name.removesuffix("-Instruct").removesuffix("-instruct")


class Contestant:
    """An engine that runs in contestant.py. Calling this object with a method's name runs that method there."""

    def __init__(self, kind, arguments, python=sys.executable, environment=None):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name("contestant.py"), kind, json.dumps(arguments)],
            env={**os.environ, **LOCAL, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.pid, self._ready = self._process.pid, False

    def _answer(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(f"an engine stopped with status {self._process.wait()}:\n{self._log.read()[-3000:]}")

    def wait(self):
        """Waits until the engine has started."""
        if not self._ready:
            self._answer()
            self._ready = True

    def __call__(self, method, **arguments):
        self.wait()
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        return self._answer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.stdin.close()
        self._process.wait()
        self._log.close()


def ours(model, profile=None, environment=None, **arguments):
    """Starts an engine with runner-core."""
    return Contestant("vllm", runner_core.engine_args(profile, model=str(model), **arguments), environment=environment)


def interleaved(runs, rounds):
    """Runs each of `runs` in turn, `rounds` times, and returns {name: {row: median rate}}.

    `runs` maps a name to a function that returns {row: rate}.
    """
    results = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            results[name].append(run())
    return {name: {row: median(r[row] for r in each) for row in each[0]} for name, each in results.items()}


def idle_share(pid, seconds=5):
    """How much of a core a process and all that it has started use together."""
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(seconds)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / seconds


def best_of(results, prefix):
    """Returns each row's highest rate among the settings whose name starts with `prefix`."""
    settings = [rates for name, rates in results.items() if name.startswith(prefix)]
    return {row: max(rates[row] for rates in settings) for row in settings[0]}


def report(title, headings, rows):
    print(f"\n{title} ({MACHINE})\n")
    print(tabulate(rows, headings, tablefmt="github", floatfmt=".1f"), flush=True)


def compare(title, subject, others):
    """Prints each workload's rates, with the ratio of `subject` to each of the `others`."""
    (name, rates), shared = subject, next(iter(others.values()))
    rows = [
        [row, rates[row], *(f"{other[row]:.1f} ({rates[row] / other[row]:.2f}x)" for other in others.values())]
        for row in shared
        if all(row in other for other in others.values())
    ]
    report(title, ["tokens/s", name, *others], rows)


def run_parts(description, parts):
    """Parses a benchmark's command line, and runs its `parts`. Each is a function of the number of rounds."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=by_name)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in [options.only] if options.only else by_name:
        by_name[name](options.rounds)
