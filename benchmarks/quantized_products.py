"""Times the cpu backend's products for all of SmolLM2-360M's weights, in bfloat16, 8 bits and 4 bits.

Each form's products replay as one graph, so the weights come from memory as they do in a step. The forms take turns,
and each one's best time counts. The results are speeds relative to bfloat16 in the same run.
"""

import argparse
from collections.abc import Callable
from time import perf_counter, thread_time

import torch
from attrs import evolve

from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_core.conformance.formats import WEIGHT_KINDS, quantized_weight
from runner_strategies import Activation, AnyWeight, Weight

LAYERS, HIDDEN, QKV, INNER, VOCABULARY = 32, 960, 1600, 2560, 49152
LAYER_SHAPES = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)  # outputs, inputs
MOST_SAMPLED_ROWS = 8  # a prefill gives the head only each request's last token
INT4_FORMS = {"int4_g32": (32, False), "int4_g64": (64, False), "uint4_g32": (32, True), "uint4_g64": (64, True)}


def make_weight(form: str, outputs: int, inputs: int) -> Weight:
    """`uint4` has zero points. A kind of the conformance suite rounds its inputs if its checkpoints do."""
    if form == "bfloat16":
        return Weight(torch.randn(1, outputs, inputs, dtype=torch.bfloat16))
    if form not in INT4_FORMS:
        return quantized_weight("w8a16" if form == "int8" else form, (1, outputs, inputs))
    group, has_zero_points = INT4_FORMS[form]
    scales = torch.rand(1, outputs, inputs // group, dtype=torch.bfloat16) / 100
    weight = evolve(quantized_weight("w4a16", (1, outputs, inputs)), scales=scales, block=(1, group))
    if not has_zero_points:
        return weight
    return evolve(weight, encoding="unsigned", zero_points=torch.randint(16, scales.shape, dtype=torch.uint8))


def pack_model(backend: CpuBackend, form: str, layers: int) -> list[AnyWeight]:
    """Every layer's weights, and then the head. A quantised model's head is int8."""
    layer = [make_weight(form, *shape) for shape in LAYER_SHAPES]
    head = make_weight(form if form == "bfloat16" else "int8", VOCABULARY, HIDDEN)
    return [backend.pack(weight) for weight in [*layer * layers, head]]


def record(backend: CpuBackend, weights: list[AnyWeight], rows: int) -> Callable[[], None]:
    """A graph of one step's products."""
    x = {inputs: torch.randn(rows, inputs, dtype=torch.bfloat16) for inputs in (HIDDEN, INNER)}
    with backend.graph_pool().record() as graph:
        for weight in weights[:-1]:
            if weight.outputs == 2 * INNER:
                backend.gated_linear(x[HIDDEN], weight, None, Activation.SILU)
            else:
                backend.linear(x[weight.inputs], weight)
        backend.linear(x[HIDDEN][:MOST_SAMPLED_ROWS], weights[-1], dtype=torch.float32)
    return graph.replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    forms = ["int8", *INT4_FORMS]
    parser.add_argument("--forms", nargs="+", default=forms, choices=[*forms, *WEIGHT_KINDS])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 256])
    parser.add_argument("--threads", type=int, default=2, help="one thread is timed by its processor time")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--seconds", type=float, default=15, help="for each number of rows")
    options = parser.parse_args()
    backend = CpuBackend(CpuOptions(threads=options.threads))
    clock = thread_time if options.threads == 1 else perf_counter
    models = {form: pack_model(backend, form, options.layers) for form in ["bfloat16", *options.forms]}
    print(f"{backend.library.instructions}, threads: {options.threads}")
    print("| Rows | bfloat16, ms |", " | ".join(options.forms), "|")
    print("|---" * (len(models) + 1) + "|")
    for rows in options.rows:
        graphs = {form: record(backend, weights, rows) for form, weights in models.items()}
        best, deadline = dict.fromkeys(graphs, float("inf")), perf_counter() + options.seconds
        while perf_counter() < deadline:
            for form, replay in graphs.items():
                started = clock()
                replay()
                best[form] = min(best[form], clock() - started)
        ratios = (f"{best['bfloat16'] / best[form]:.2f}x" for form in options.forms)
        print(f"| {rows} | {best['bfloat16'] * 1e3:.1f} |", " | ".join(ratios), "|")


if __name__ == "__main__":
    main()
