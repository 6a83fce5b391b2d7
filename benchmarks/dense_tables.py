"""Prints dense.py's results as Markdown tables."""

import json
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from harness import US, report, short_name
from tuning import LLAMA_CPP, OPENVINO
from workload import ONE_REQUEST, rows_of

PEERS = LLAMA_CPP, OPENVINO


def _bytes_in_a_step(model, weight_bytes):
    """Returns what one request reads for a token: its cache, and the weights but for the experts that it skips.

    The embedding counts, because it is these models' output layer too. Every weight is taken to have the same size.
    """
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    width, layers, row = config["hidden_size"], config["num_hidden_layers"], rows_of(model, 16)[ONE_REQUEST]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]

    def parameters(experts):
        layer = 2 * width + 2 * kv_width + 3 * experts * config["intermediate_size"]
        return width * (config["vocab_size"] + layers * layer)

    share = parameters(config.get("num_experts_per_tok", 1)) / parameters(config.get("num_local_experts", 1))
    return share * weight_bytes + 2 * 2 * layers * kv_width * (row.prompt_tokens + row.steps / 2)


def _rates(model, by_bits):
    rows = []
    for bits, found in by_bits.items():
        for name, rates in found[US]["rates"].items():
            own, others = median(rates), [median(found[peer]["rates"][name]) for peer in PEERS]
            rows.append([bits, name, f"{own:,.1f}", *(f"{other:,.1f} ({own / other:.2f}x)" for other in others)])
    report(f"{short_name(model)}, tokens/s; brackets give our ratio to the peer", ["Bits", "", US, *PEERS], rows)


def _bandwidth(model, _by_bits, found):
    read = _bytes_in_a_step(model, found[US]["weight_bytes"]) * median(found[US]["rates"][ONE_REQUEST]) / 1e9
    return [read, median(found["GB/s"]), f"{read / median(found['GB/s']):.0%}"]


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
        ("One request's share of the bandwidth", ["We read, GB/s", "Bandwidth, GB/s", "Share"], _bandwidth),
        ("Perplexity, its change from the same engine's at 16 bits, and the weights' size", [US, *PEERS], _quality),
        ("The peers' best settings", PEERS, _settings),
    ):
        rows = [
            [short_name(model), bits, *cells(model, by_bits, found)]
            for model, by_bits in results.items()
            for bits, found in by_bits.items()
        ]
        report(title, ["Model", "Bits", *headings], rows)
