"""SmolLM2 on runner-core and on llama.cpp built for this machine: 128 tokens in, 64 out."""

import argparse
from functools import partial
from itertools import product

from harness import SMALL, best_of, compare, interleaved, ours
from peers import llama_cpp

WORKLOAD = {"batch_sizes": [1, 8, 32], "prompt_tokens": 128, "new_tokens": 64}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    settings = {
        f"llama.cpp {dtype}, flash attention {flash}": partial(llama_cpp, options.model, dtype, flash, **WORKLOAD)
        for dtype, flash in product(("f16", "bf16"), ("on", "off"))
    }
    trial = interleaved(settings, 1)
    best = best_of(trial, "llama.cpp")
    winners = {name: run for name, run in settings.items() if trial[name].items() & best.items()}
    with ours(options.model) as engine:
        engine("throughput", **{**WORKLOAD, "batch_sizes": [1]})
        results = interleaved({"ours": partial(engine, "throughput", **WORKLOAD), **winners}, options.rounds)
        compare(options.model, ("runner-core", results["ours"]), {"llama.cpp": best_of(results, "llama.cpp")})
        seconds = engine("stats")["warm_up_seconds"]
    print(f"\nBest settings: {'; '.join(winners)}. Our warm-up and capture: {seconds:.1f} s.")
