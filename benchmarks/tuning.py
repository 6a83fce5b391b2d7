"""Finds each peer's fastest setting for each row, and its perplexity. Both are measured once, and then cached."""

import json
import sys
from hashlib import sha256
from itertools import product
from pathlib import Path

import peers
from harness import CACHE, GRANITE, LARGER, MACHINE, SMALL
from workload import Row, prefill_first, prompts, rows_of, take_turn, windows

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


def settings(peer, model, bits):
    """Returns the settings to try. The first is the one whose perplexity is measured."""
    formats = FORMATS[peer][bits]
    if peer == LLAMA_CPP:
        choices = [*product(formats, (True, False), [512]), *product(formats[:1], (True, False), [128])]
        return [dict(zip(("weights", "flash_attention", "ubatch"), choice, strict=True)) for choice in choices]
    wide_cache = {"KV_CACHE_PRECISION": "f16"}  # the default is 8 bits
    changes = [{}, wide_cache, {"paged": False, **wide_cache}]
    if bits < 16:
        changes.append({"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", **wide_cache})
    if model == GRANITE:
        changes.append({"weights": formats[0] + peers.ALL_EXPERTS, **wide_cache})
    return [{"weights": formats[0], "paged": True, **change} for change in changes]


def start(peer, model, bits):
    """Starts a peer that can take any of its settings."""
    return START[peer](model, {setting["weights"] for setting in settings(peer, model, bits)})


def _applies(setting, row):
    """`ubatch` changes only prefill. Without paging, OpenVINO would prefill a batch again for every turn."""
    if setting.get("ubatch", 512) != 512:
        return not row.steps
    return setting.get("paged", True) or row.requests == 1 or not row.steps


def _cached(kind, peer, model, bits, depends_on, measure):
    digest = sha256(json.dumps([VERSIONS[peer], depends_on]).encode()).hexdigest()[:12]
    if not (path := CACHE / kind / f"{peer} {Path(model).name} {bits} {digest}.json").exists():
        print(f"Measuring the {kind} of {peer} for {model} at {bits} bits", file=sys.stderr)
        with start(peer, model, bits) as engine:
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


def _is_long(row, rate):
    return not row.steps and row.requests * row.prompt_tokens > LONG_SECONDS * rate


def trial(peer, model, bits):
    """Returns {row: [the best rate of each setting]}. The rate is 0 if the setting does not apply."""
    candidates, rows = settings(peer, model, bits), rows_of(model, bits)
    shortened = {name: _shortened(row) for name, row in prefill_first(rows).items()}

    def measure(engine):
        """A setting takes all rows in one go, because a peer may be slow to change its setting."""
        rates = {name: [0.0] * len(candidates) for name in shortened}
        for turn in range(TRIAL_ROUNDS):
            best = {name: max(found) for name, found in rates.items()}
            for (index, setting), (name, row) in product(enumerate(candidates), shortened.items()):
                is_contender = rates[name][index] >= CONTENDER * best[name]
                if _applies(setting, row) and is_contender and not (turn and _is_long(row, best[name])):
                    rates[name][index] = max(rates[name][index], _trial_turn(engine, setting, model, row, turn))
        return rates

    return _cached("settings", peer, model, bits, [MACHINE, candidates, rows], measure)


def best_settings(peer, model, bits):
    """Returns {row: setting}."""
    rates = trial(peer, TRIED_ON.get(model, model), bits)
    return {row: settings(peer, model, bits)[rates[row].index(max(rates[row]))] for row in rows_of(model, bits)}


def quality(engine, model, **setting):
    return {
        "perplexity": engine("perplexity", prompts=windows(model), **setting),
        "weight_bytes": engine("weight_bytes", **setting),
    }


def peer_quality(peer, model, bits):
    """Returns the perplexity and the size of the weights, with the peer's default setting."""
    default = settings(peer, model, bits)[0]
    return _cached("quality", peer, model, bits, [default, windows(model)], lambda it: quality(it, model, **default))
