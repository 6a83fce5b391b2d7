"""SmolLM2 on runner-core, llama.cpp built for this machine, and vLLM's own CPU runner. Draws the README's chart."""

import argparse
import json
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig

import chart
import limits
from harness import CACHE, LARGER, MACHINE, SMALL, interleaved, ours, report
from peers import llama_cpp, vllm_cpu

US, LLAMA_CPP, VLLM = "runner-core", "llama.cpp", "vLLM's CPU runner"
NEW_TOKENS = 64
SETTINGS = {
    LLAMA_CPP: [{"dtype": d, "flash_attention": f} for d, f in product(("f16", "bf16"), ("on", "off"))],
    VLLM: [{"dtype": d, "enforce_eager": e} for d, e in product(("bfloat16", "float32"), (True, False))],
}


class Row(NamedTuple):
    """One row of the table of results."""

    phase: str
    requests: int
    prompt_tokens: int
    targets: tuple[float, float]  # the goal for our ratio to each peer

    @property
    def key(self):
        return "prefill" if self.phase == "prefill" else f"decode, {self.requests}"


ROWS = {
    "decode, 1 request": Row("decode", 1, 128, (1.3, 3)),
    "decode, 8": Row("decode", 8, 128, (2, 3)),
    "decode, 32": Row("decode", 32, 128, (2, 2)),
    "prefill, 8 x 128": Row("prefill", 8, 128, (1.4, 1.2)),
    "decode at 4,096": Row("decode", 1, 4096, (1.3, 1.3)),
    "prefill of 4,096": Row("prefill", 1, 4096, (1.3, 1.3)),
}
WORKLOADS = {
    workload: [name for name, row in ROWS.items() if (row.requests, row.prompt_tokens) == workload]
    for workload in dict.fromkeys((row.requests, row.prompt_tokens) for row in ROWS.values())
}


@contextmanager
def started(name, model, setting):
    """Starts an engine. Yields a function that takes the names of one workload's rows, and returns their rates."""

    def rates(run, names, new_tokens=NEW_TOKENS):
        row, with_prefill = ROWS[names[0]], any(ROWS[name].phase == "prefill" for name in names)
        workload = {"batch_sizes": [row.requests], "prompt_tokens": row.prompt_tokens, "new_tokens": new_tokens}
        measured = run("throughput" if with_prefill else "decode_only", **workload)
        print(name, setting, row.prompt_tokens, measured, file=sys.stderr)
        return {name: measured[ROWS[name].key] for name in names}

    if name == LLAMA_CPP:
        yield partial(rates, lambda _, **workload: llama_cpp(model, **setting, **workload))
        return
    with ours(model) if name == US else vllm_cpu(model, **setting) as engine:
        yield partial(rates, engine)


def warm_up(rates):
    """Waits for the engine to start, and runs a short workload."""
    rates(["decode, 1 request"], 16)


def best_settings(peer):
    """Returns the peer's fastest setting for each row.

    Settings are tried once for each kind of machine, on the smaller model with shorter answers, and the results are
    cached.
    """
    if not (kept := CACHE / "settings" / f"{peer} on {MACHINE}.json".replace("/", "-")).exists():
        trials = []
        for setting in SETTINGS[peer]:
            with started(peer, SMALL, setting) as rates:
                warm_up(rates)
                trials.append({row: rate for names in WORKLOADS.values() for row, rate in rates(names, 24).items()})
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(trials))
    trials = json.loads(kept.read_text())
    return {row: max(zip(SETTINGS[peer], trials, strict=True), key=lambda pair: pair[1][row])[0] for row in ROWS}


def contest(model, chosen, rounds):
    """Returns {engine: {row: median rate}}. The engines take turns at each workload.

    The machine's limits are measured in the same rounds, and appear as the engine "limits".
    """
    with ExitStack() as stack:
        running, runs = {}, {("limits", "", 0): limits.measure}
        for index, names in enumerate(WORKLOADS.values()):
            for engine, name in product((US, *SETTINGS), names):
                setting = chosen[engine][name] if engine in chosen else {}
                if (key := (engine, json.dumps(setting))) not in running:
                    running[key] = stack.enter_context(started(engine, model, setting))
                # A prefill run also decodes. Its decode rate counts if it beats that of the setting chosen for decode.
                runs[*key, index] = partial(running[key], names[: names.index(name) + 1])
        for rates in running.values():
            warm_up(rates)
        results = defaultdict(dict)
        for (engine, *_), rates in interleaved(runs, rounds).items():
            results[engine] |= {row: max(rate, results[engine].get(row, 0)) for row, rate in rates.items()}
    return results


def bound(model, row, machine):
    """Returns the tokens per second if memory and arithmetic both ran at their limits and nothing else took time."""
    config = AutoConfig.from_pretrained(model)
    width, layers, head = config.hidden_size, config.num_hidden_layers, config.hidden_size * config.vocab_size
    kv_width = config.num_key_value_heads * config.head_dim
    body = layers * width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
    if row.phase == "prefill":
        return machine["GFLOP/s"] * 1e9 / (2 * body + 2 * layers * width * row.prompt_tokens)
    context = row.prompt_tokens + NEW_TOKENS / 2
    flops = row.requests * (2 * (body + head) + 4 * layers * width * context)
    size = 2 * (body + head + row.requests * 2 * layers * kv_width * context)
    return row.requests * 1e9 / max(flops / machine["GFLOP/s"], size / machine["GB/s"])


def show(model, results):
    def beside(peer, name, target):
        ratio = results[US][name] / results[peer][name]
        return f"{results[peer][name]:.1f} ({ratio:.2f}x{'' if ratio >= target else f', under {target}x'})"

    rows = []
    for name, row in ROWS.items():
        own, most = results[US][name], results["bound"][name]
        peers = (beside(peer, name, target) for peer, target in zip(SETTINGS, row.targets, strict=True))
        rows.append([name, own, *peers, f"{most:.0f} ({own / most:.0%})"])
    report(model, ["tokens/s", US, *SETTINGS, "The machine's limit"], rows)
    print("\nLimits:", ", ".join(f"{value:.1f} {unit}" for unit, value in results["limits"].items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGER], help="Llama checkpoints in one file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, default=Path(__file__).parents[1] / "docs/speed.svg")
    options = parser.parse_args()

    chosen, by_model = {peer: best_settings(peer) for peer in SETTINGS}, {}
    settings = [
        [name, *(" ".join(f"{k}={v}" for k, v in own[name].items()) for own in chosen.values())] for name in ROWS
    ]
    report("Best settings", ["", *chosen], settings)
    for model in options.models:
        by_model[Path(model).name] = results = contest(model, chosen, options.rounds)
        results["bound"] = {name: bound(model, row, results["limits"]) for name, row in ROWS.items()}
        show(model, results)
        (CACHE / "dense.json").write_text(json.dumps(by_model))
    chart.draw(options.chart, by_model, [US, *SETTINGS], list(ROWS), MACHINE)
