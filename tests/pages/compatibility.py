"""Runs the whole matrix, and writes docs/compatibility.md from the results."""

import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import pytest

import conftest  # noqa: F401  the tests' environment, which must be set before vLLM is imported
from support.matrix import AXES, EQUAL, cells, outcome, pairs_of
from support.other_inputs import MODELS, OWN_LAYOUTS, other_cells, other_outcome

PAGE = Path(__file__).parents[2] / "docs/compatibility.md"
METHOD = """# Compatibility

`make matrix` writes this page. It ran {runs} combinations through vLLM {vllm} on the `cpu` backend, with tiny random
float32 models and up to two ranks. **Yes** means transformers' tokens, its logprobs within 1e-3, and counters that
show graphs, drafts, cache hits and transfers taking place where they were on. For quantised weights, transformers gets
the dequantised ones. For an 8-bit KV cache it gets a cache that rounds, and the median error of the logprobs must be
under a quarter of that against a cache that does not.

There is one run for each attention, proposer and parallelism. Graph mode, update strategy, PD (through a file
connector), async scheduling, chunking, the prefix cache, KV offloading, the experts' dispatch, EPLB, shared memory or
gloo, the KV cache's type (the model's, FP8 or int8), the weights
({weights}) and a further feature
({features}) vary between them, so that every pair of values occurs.
Left out are those that vLLM refuses for any worker: routed experts with PP, with PCP or without the prefix cache,
LoRA with EPLB, and offloading of recurrent layers without the prefix cache. Beside a connector, weights are reloaded
without sleep, and routed experts keep vLLM from taking a transfer.
Dispatch, EPLB and shared memory take effect only where experts lie on several ranks.
{equal} runs were equal, and they cover {covered} of the {all} pairs.
"""
OTHERS = """
Models that take images or pool have a run for each layout, in which graph mode and async scheduling vary.
For pooling, **yes** means transformers' embeddings within 2e-4.
"""


def result_of(cell):
    try:
        result = (other_outcome if "model" in cell else outcome)(cell=cell)
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        print(error, file=sys.stderr)
        result = f"FAILED: {str(error).strip().splitlines()[-1]}"
    print(*cell.values(), result, sep=", ", flush=True)
    return result


def page(all_results):
    reasons = list(dict.fromkeys(result for _, result in all_results if result != EQUAL))
    results = [(cell, result) for cell, result in all_results if "model" not in cell]
    every_pair = set().union(*(pairs_of(cell) for cell, _ in results))
    equal = [cell for cell, result in results if result == EQUAL]
    marks = {
        tuple(cell.values())[: 2 if "model" in cell else 3]: "yes"
        if result == EQUAL
        else f"note {reasons.index(result) + 1}"
        for cell, result in all_results
    }
    layouts = AXES["parallelism"]
    covered = len(set().union(*map(pairs_of, equal)))
    lines = [
        METHOD.format(
            weights=", ".join(AXES["weights"]),
            features=", ".join(AXES["feature"][1:]),
            runs=len(results),
            vllm=version("vllm"),
            equal=len(equal),
            covered=covered,
            all=len(every_pair),
        ),
        f"| Attention | Proposer | {' | '.join(layouts)} |",
        "|---" * (2 + len(layouts)) + "|",
    ]
    for attention in AXES["attention"]:
        for proposer in AXES["proposer"]:
            row = " | ".join(marks[attention, proposer, layout] for layout in layouts)
            lines.append(f"| `{attention}` | {proposer} | {row} |")
    lines += [OTHERS, f"| Model | {' | '.join(OWN_LAYOUTS)} |", "|---" * (1 + len(OWN_LAYOUTS)) + "|"]
    lines += [f"| {model} | {' | '.join(marks[model, layout] for layout in OWN_LAYOUTS)} |" for model in MODELS]
    lines += [""] * bool(reasons) + [f"{number}. {reason}" for number, reason in enumerate(reasons, 1)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        every_cell = [*other_cells(), *cells()]
        results = list(zip(every_cell, pool.map(result_of, every_cell), strict=True))
    PAGE.write_text(page(results))
    sys.exit(any(result.startswith("FAILED") for _, result in results))
