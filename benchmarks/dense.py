"""Three models at 16, 8 and 4 bits, on runner-core, llama.cpp and OpenVINO GenAI. Draws the README's chart.

The results are saved after each model and precision. A run of some of them replaces only those.
"""

import argparse
import json
import sys
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import chart
import dense_tables
import limits
import tuning
from harness import CACHE, GRANITE, IN_PROCESS, LARGER, MACHINE, SMALL, US, ours
from workload import MEMORY_BOUND, prefill_first, prompts, rows_of, take_turn

MODELS = [SMALL, LARGER, GRANITE]
PROFILES = {16: "default", 8: "cpu-int8", 4: "cpu-int4"}
# The engine runs in its caller's process, as the peers do. A second process would compete for the same cores.
FLAGS = {"environment": IN_PROCESS, "async_scheduling": False, "max_model_len": 8192, "max_num_seqs": 32}


def experts_read(model, bits):
    """Returns how many experts of a layer a step needs, by row. The timed engine does not record that."""
    if model != GRANITE:
        return dict.fromkeys(MEMORY_BOUND, 1)
    rows = {name: rows_of(model, bits)[name] for name in MEMORY_BOUND}
    with ours(model, PROFILES[bits], enable_return_routed_experts=True, **FLAGS) as engine:
        return {
            name: engine("experts_in_a_step", prompts=prompts(model, row.requests, row.prompt_tokens), steps=row.steps)
            for name, row in rows.items()
        }


def contest(model, bits, rounds):
    """Returns each engine's rates in each round, its settings and its quality; and the bandwidth in each round."""
    rows = rows_of(model, bits)
    found = {
        peer: {"settings": tuning.best_settings(peer, model, bits), **tuning.peer_quality(peer, model, bits)}
        for peer in tuning.START
    }
    found["experts"] = experts_read(model, bits)
    with ExitStack() as stack:
        engines = {US: stack.enter_context(ours(model, PROFILES[bits], **FLAGS))}
        for peer in tuning.START:
            engines[peer] = stack.enter_context(tuning.start(peer, model, bits))
        found[US] = {"profile": PROFILES[bits], "settings": {name: {} for name in rows}}
        found[US] |= tuning.quality(engines[US], model)  # also a warm-up
        for name, engine in engines.items():
            engine.wait()
            found[name]["rates"] = {row: [] for row in rows}
        bandwidths = {row: [] for row in MEMORY_BOUND}
        # A row has all its rounds together, because a peer may be slow to change its setting.
        for row, turn in product(prefill_first(rows), range(rounds)):
            if row in bandwidths:
                bandwidths[row].append(limits.measure()["GB/s"])
            for name, engine in engines.items():
                found[name]["rates"][row].append(
                    take_turn(engine, found[name]["settings"][row], model, rows[row], turn)
                )
    return {**found, "GB/s": bandwidths}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--bits", nargs="+", type=int, choices=PROFILES, default=list(PROFILES))
    parser.add_argument("--rounds", type=int, default=5, help="with 0, the saved results are shown")
    parser.add_argument("--results", type=Path, default=CACHE / "dense.json")
    parser.add_argument("--chart", type=Path, default=Path(__file__).parents[1] / "docs/speed.svg")
    options = parser.parse_args()

    by_machine = json.loads(options.results.read_text()) if options.results.exists() else {}
    saved = by_machine.setdefault(MACHINE, {})
    for model in options.models if options.rounds > 0 else ():
        for bits in options.bits:
            started = time.monotonic()
            saved.setdefault(model, {})[str(bits)] = contest(model, bits, options.rounds)
            options.results.write_text(json.dumps(by_machine, indent=1))
            print(f"{model} at {bits} bits took {time.monotonic() - started:.0f} s", file=sys.stderr)
    if not saved:
        parser.error(f"{options.results} has no results for {MACHINE}")
    results = {
        model: {bits: saved[model][str(bits)] for bits in PROFILES if str(bits) in saved[model]}
        for model in MODELS
        if model in saved
    }
    dense_tables.show(results)
    chart.draw(options.chart, results, MACHINE)


if __name__ == "__main__":
    main()
