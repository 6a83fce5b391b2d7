"""Where both cores' time goes while a few requests decode at 16 bits. It needs Linux's `perf`."""

import signal
import subprocess
import tempfile
import time
from collections import Counter
from functools import partial

from dense import FLAGS
from harness import GRANITE, SMALL, ours, report, run, run_parts, short_name
from workload import MEMORY_BOUND, prompts, rows_of

PRODUCTS, BARRIERS, KERNELS, BETWEEN = PARTS = "Products of weights", "Barriers", "Other kernels", "Between graphs"
PART_OF_KERNEL = {"multiply_tile": PRODUCTS, "meet": BARRIERS, "next_task": BARRIERS}
ATTACH_SECONDS = 0.3
ENDLESS = 4000  # tokens


def part_of(sample):
    """A sample is an address, a function and its library."""
    return PART_OF_KERNEL.get(sample.split()[1], KERNELS) if "runner_backends/cpu/" in sample else BETWEEN


def shares(pid, work):
    """Returns the percentage of the process's samples in each part, while `work` runs."""
    with tempfile.TemporaryDirectory() as folder:
        with subprocess.Popen(["perf", "record", "-q", "-o", f"{folder}/samples", "-p", str(pid)]) as recorder:
            time.sleep(ATTACH_SECONDS)
            work()
            recorder.send_signal(signal.SIGINT)
        samples = run("perf", "script", "-i", f"{folder}/samples", "-F", "ip,sym,dso").splitlines()
    found = Counter(map(part_of, samples))
    return [f"{found[part] / len(samples):.0%}" for part in PARTS]


def decoding(rounds):
    table = []
    for model in (SMALL, GRANITE):
        for row in map(rows_of(model, 16).get, MEMORY_BOUND):
            with ours(model, **FLAGS) as engine:  # a new one for each row, as its requests do not finish
                batch = prompts(model, row.requests, row.prompt_tokens)
                engine("begin", prompts=batch, new_tokens=ENDLESS, cache_salt=None)
                found = shares(engine.pid, partial(engine, "proceed", seconds=rounds))
            table.append([short_name(model), row.requests, *found])
    report("Decoding, by `perf record`", ["Model", "Requests", *PARTS], table)


if __name__ == "__main__":
    run_parts(__doc__, [decoding])
