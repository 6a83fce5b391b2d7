"""Finds each peer's fastest setting for each row, and its perplexity. Both are measured once, and then cached."""

import json
import sys
from hashlib import sha256
from itertools import product
from pathlib import Path

import peers
from harness import CACHE, LARGER, MACHINE, SMALL
from workload import Row, prompts, rows_of, take_turn, windows

LLAMA_CPP, OPENVINO = "llama.cpp", "OpenVINO GenAI"
START = {LLAMA_CPP: peers.llama_cpp, OPENVINO: peers.openvino}
VERSIONS = {LLAMA_CPP: peers.LLAMA_CPP_PYTHON, OPENVINO: peers.OPENVINO_GENAI}
FORMATS = {
    LLAMA_CPP: {16: ["bf16", "f16"], 8: ["Q8_0"], 4: ["Q4_0"]},
    OPENVINO: {16: ["fp16"], 8: ["int8"], 4: ["int4"]},
}
TRIED_ON = {LARGER: SMALL}  # one architecture in two sizes needs only one trial
TRIAL_TOKENS = 2048  # a trial cuts longer prompts to this
TRIAL_PROMPTS = 4  # a trial prefills no more than this; its batches decode from copies, with other last tokens
TRIAL_ROUNDS = 2
LONG_SECONDS = 1.5  # a prefill that takes this long needs no second round
CONTENDER = 0.7  # a setting with less than this share of the best rate gets no further round


def settings(peer, bits):
    """Returns the settings to try. The first is the peer's default."""
    formats = FORMATS[peer][bits]
    if peer == LLAMA_CPP:
        choices = [*product(formats, (True, False), [512]), *product(formats[:1], (True, False), [128])]
        return [dict(zip(("weights", "flash_attention", "ubatch"), choice, strict=True)) for choice in choices]
    wide_cache = {"KV_CACHE_PRECISION": "f16"}  # the default is 8 bits
    changes = [{}, wide_cache, {"paged": False, **wide_cache}]
    if bits < 16:
        changes.append({"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", **wide_cache})
    return [{"weights": formats[0], "paged": True, **change} for change in changes]


def _applies(setting, row):
    """`ubatch` changes only prefill. Without paging, OpenVINO would prefill a batch again for every turn."""
    if setting.get("ubatch", 512) != 512:
        return not row.steps
    return setting.get("paged", True) or row.requests == 1 or not row.steps


def _cached(kind, peer, model, bits, depends_on, measure):
    digest = sha256(json.dumps([VERSIONS[peer], depends_on]).encode()).hexdigest()[:12]
    if not (path := CACHE / kind / f"{peer} {Path(model).name} {bits} {digest}.json").exists():
        print(f"Measuring the {kind} of {peer} for {model} at {bits} bits", file=sys.stderr)
        with START[peer](model, FORMATS[peer][bits]) as engine:
            found = measure(engine)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


def _shortened(row):
    requests = row.requests if row.steps else min(row.requests, TRIAL_PROMPTS)
    return Row(requests, min(row.prompt_tokens, TRIAL_TOKENS), row.steps // 4)


def _trial_turn(engine, setting, model, row, turn):
    if not row.steps:
        return take_turn(engine, setting, model, row, turn)
    few = prompts(model, TRIAL_PROMPTS, row.prompt_tokens)
    batch = [[*few[index % len(few)][:-1], few[0][index]] for index in range(row.requests)]
    return engine("decode", prompts=batch, steps=row.steps, **setting)


def trial(peer, model, bits):
    """Returns {row: [the best rate of each setting]}. The rate is 0 if the setting does not apply."""
    candidates, rows = settings(peer, bits), rows_of(model, bits)

    def rates_of(engine, row):
        rates = [0.0] * len(candidates)
        for turn in range(TRIAL_ROUNDS):
            floor = CONTENDER * max(rates)
            for index, setting in enumerate(candidates):
                if _applies(setting, row) and rates[index] >= floor:
                    rates[index] = max(rates[index], _trial_turn(engine, setting, model, row, turn))
            if not row.steps and row.requests * row.prompt_tokens > LONG_SECONDS * max(rates):
                break
        return rates

    def measure(engine):
        prefill_first = sorted(rows, key=lambda name: rows[name].steps > 0)
        return {name: rates_of(engine, _shortened(rows[name])) for name in prefill_first}

    return _cached("settings", peer, model, bits, [MACHINE, candidates, rows], measure)


def best_settings(peer, model, bits):
    """Returns {row: setting}."""
    rates = trial(peer, TRIED_ON.get(model, model), bits)
    return {row: settings(peer, bits)[rates[row].index(max(rates[row]))] for row in rows_of(model, bits)}


def quality(engine, model, **setting):
    return {
        "perplexity": engine("perplexity", prompts=windows(model), **setting),
        "weight_bytes": engine("weight_bytes", **setting),
    }


def peer_quality(peer, model, bits):
    """Returns the perplexity and the size of the weights, with the peer's default setting."""
    default = settings(peer, bits)[0]
    return _cached("quality", peer, model, bits, [default, windows(model)], lambda it: quality(it, model, **default))
