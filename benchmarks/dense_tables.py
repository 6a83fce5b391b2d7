"""Prints dense.py's results as Markdown tables."""

import json
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from harness import US, report, short_name
from tuning import LLAMA_CPP, OPENVINO
from workload import MEMORY_BOUND, rows_of

PEERS = LLAMA_CPP, OPENVINO


def _bytes_in_a_step(model, row, weight_bytes, experts_read):
    """Returns what a step reads: its requests' caches, and the weights but for the experts that none of them needs.

    The embedding counts, because it is these models' output layer too. Every weight is taken to have the same size.
    """
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]

    def parameters(experts):
        layer = 2 * width + 2 * kv_width + 3 * experts * config["intermediate_size"]
        return width * (config["vocab_size"] + layers * layer)

    share = parameters(experts_read) / parameters(config.get("num_local_experts", 1))
    return share * weight_bytes + 2 * 2 * layers * kv_width * row.requests * (row.prompt_tokens + row.steps / 2)


def _rates(model, by_bits):
    rows = []
    for bits, found in by_bits.items():
        for name, rates in found[US]["rates"].items():
            own, others = median(rates), [median(found[peer]["rates"][name]) for peer in PEERS]
            rows.append([bits, name, f"{own:,.1f}", *(f"{other:,.1f} ({own / other:.2f}x)" for other in others)])
    report(f"{short_name(model)}, tokens/s; brackets give our ratio to the peer", ["Bits", "", US, *PEERS], rows)


def _bandwidth(model, _by_bits, found):
    def cell(name):
        row, bandwidth = rows_of(model, 16)[name], median(found["GB/s"][name])
        step_bytes = _bytes_in_a_step(model, row, found[US]["weight_bytes"], found["experts"][name])
        read = step_bytes * median(found[US]["rates"][name]) / row.requests / 1e9
        return f"{read:.1f} of {bandwidth:.1f} ({read / bandwidth:.0%})"

    return [*map(cell, MEMORY_BOUND), " and ".join(f"{count:.1f}" for count in found["experts"].values())]


def _quality(_model, by_bits, found):
    def cell(engine):
        perplexity, base = found[engine]["perplexity"], by_bits.get(16, found)
        change = "" if base is found else f" ({perplexity / base[engine]['perplexity'] - 1:+.1%})"
        return f"{perplexity:.3f}{change}, {found[engine]['weight_bytes'] / 1e6:,.0f} MB"

    return [cell(engine) for engine in (US, *PEERS)]


def _settings(_model, _by_bits, found):
    def cell(peer):
        rows_by_setting = {}
        for name, setting in found[peer]["settings"].items():
            rows_by_setting.setdefault(" ".join(f"{k}={v}" for k, v in setting.items()), []).append(name)
        return "<br>".join(f"`{setting}`: {'; '.join(names)}" for setting, names in rows_by_setting.items())

    return [cell(peer) for peer in PEERS]


def show(results):
    """`results` is {model: {bits: what `dense.contest` returned}}."""
    for model, by_bits in results.items():
        _rates(model, by_bits)
    for title, headings, cells in (
        ("What we read of the bandwidth, in GB/s", [*MEMORY_BOUND, "Experts read in a layer"], _bandwidth),
        ("Perplexity, its change from the same engine's at 16 bits, and the weights' size", [US, *PEERS], _quality),
        ("The peers' best settings", PEERS, _settings),
    ):
        rows = [
            [short_name(model), bits, *cells(model, by_bits, found)]
            for model, by_bits in results.items()
            for bits, found in by_bits.items()
        ]
        report(title, ["Model", "Bits", *headings], rows)
