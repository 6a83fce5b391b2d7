"""The combinations of features, and running one of them through real vLLM."""

import random
import re
import tempfile
from contextlib import ExitStack
from functools import cache
from itertools import combinations, product

from vllm.config import KVTransferConfig

from support import drafters
from support.checkpoints import tiny
from support.compressed import compressed
from support.engines import greedy
from support.features import FEATURES, Feature
from support.hybrid_drafters import qwen_mtp
from support.hybrids import FULL, LINEAR, tiny_hybrid
from support.online import rounded_beforehand
from support.oracle import prompts
from support.quantized import WHOLE_GROUPS, as_modelslim, quantized
from support.ranks import apart, spread
from support.transfers import connector, decode_profile

LAYOUTS = {
    "one rank": {},
    "TP": {"tp": 2},
    "PP": {"pp": 2},
    "DP + EP": {"dp": 2, "ep": True},
    "DCP": {"tp": 2, "dcp": 2},
    "PCP": {"pcp": 2},
    "PCP + DCP": {"pcp": 2, "dcp": 2},
}
# Each takes a checkpoint, and gives what is served and its dequantised twin.
WEIGHTS = {
    "unquantised": lambda model: (model, model),
    "block FP8": lambda model: quantized(model, "block_fp8"),
    "ModelSlim W8A8": as_modelslim,
    "W4A16": lambda model: compressed(model, "w4a16_zero_points"),
    "NVFP4": lambda model: compressed(model, "nvfp4"),
    "int4 while loading": lambda model: (model, rounded_beforehand(model, "int4")),
}
CANDIDATES = 200  # for each cell
AXES = {
    "attention": ["gqa", "mla", "sfa", "gdn"],
    "proposer": ["none", "ngram", "suffix", "mtp", "eagle", "eagle3", "dflash", "dspark", "draft_model"],
    "parallelism": list(LAYOUTS),
    "graph mode": ["none", "full_decode_only", "piecewise", "full_and_piecewise", "full"],
    "update": ["static_buffers", "host_params"],
    "PD": [False, True],
    "async": [False, True],
    "chunking": [False, True],
    "prefix cache": [False, True],
    "weights": list(WEIGHTS),
    "KV cache": ["auto", "fp8", "int8_per_token_head"],
    "dispatch": ["all_gather", "all_to_all"],
    "EPLB": [False, True],
    "shared memory": [False, True],
    "offloading": [False, True],
    "feature": ["none", *FEATURES],
}
# vLLM itself refuses these, whoever the worker is. Each is a part of a cell.
RULED_OUT = [
    *({"feature": "routed experts", "parallelism": layout} for layout in ("PP", "PCP", "PCP + DCP")),
    {"feature": "routed experts", "prefix cache": False},
    {"feature": "LoRA", "EPLB": True},
    {"attention": "gdn", "offloading": True, "prefix cache": False},
]
EQUAL = "equal"


def pairs_of(cell):
    return set(combinations(cell.items(), 2))


def is_possible(cell):
    return not any(part.items() <= cell.items() for part in RULED_OUT)


@cache
def cells():
    """One for each triple of the first three axes. The other axes take the values that add most new pairs."""
    rng, seen, chosen = random.Random(0), set(), []
    for triple in product(*list(AXES.values())[:3]):
        others = (tuple(map(rng.choice, list(AXES.values())[3:])) for _ in range(CANDIDATES))
        candidates = (dict(zip(AXES, triple + rest, strict=True)) for rest in others)
        chosen.append(max(filter(is_possible, candidates), key=lambda cell: len(pairs_of(cell) - seen)))
        seen |= pairs_of(chosen[-1])
    return chosen


def _target(attention, proposer):
    """The target, and the same as transformers loads it. It has one KV head, so that two tensor ranks share that."""
    layers = {"eagle3": 8, "dflash": 4, "dspark": 4}.get(proposer, 2)
    if attention == "gdn":
        changes = {"num_key_value_heads": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
        changes |= {"num_hidden_layers": layers, "layer_types": (LINEAR, FULL) * (layers // 2)}
        pair = qwen_mtp("qwen3_5_moe", **changes) if proposer == "mtp" else None
        return (pair.target, pair.oracle) if pair else [tiny_hybrid("qwen3_5_moe", **changes)] * 2
    family = {"gqa": "qwen3_moe", "mla": "deepseek_v3", "sfa": "deepseek_v32"}[attention]
    if proposer == "mtp":
        pair = drafters.mtp("glm4_moe") if attention == "gqa" else drafters.mtp(family, **WHOLE_GROUPS)
        return pair.target, pair.oracle
    changes = {"num_key_value_heads": 1} if attention == "gqa" else WHOLE_GROUPS
    return [tiny(family, num_hidden_layers=layers, **changes)] * 2


def _options(proposer):
    if proposer in ("mtp", "ngram", "suffix"):
        return {"min_match": 1} if proposer == "ngram" else {}
    return (drafters.draft_model(draft="llama") if proposer == "draft_model" else getattr(drafters, proposer)()).options


def _offloading(other):
    """vLLM's flag would replace another connector, so the two are nested."""
    if other is None:
        return {"kv_offloading_size": 0.02}
    settings = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 20 << 20}}
    keys = "kv_connector", "kv_connector_module_path", "kv_connector_extra_config", "kv_role"
    nested = {"connectors": [{key: getattr(other, key) for key in keys}, settings | {"kv_role": "kv_both"}]}
    both = KVTransferConfig(kv_connector="MultiConnector", kv_role=other.kv_role, kv_connector_extra_config=nested)
    return {"kv_transfer_config": both}


def refusal_in(error):
    """The result of a cell whose start-up refused. Any other error is raised again."""
    is_deliberate = isinstance(error, ValueError | NotImplementedError) or "Worker failed with error" in str(error)
    if not is_deliberate or " failed in " in str(error):
        raise error
    text = str(error.errors()[0]["ctx"]["error"] if hasattr(error, "errors") else error)
    return "refused: " + re.sub(r"^Worker failed with error '|', please check the stack trace.*", "", text)


@apart
def outcome(cell):
    """EQUAL, or the reason for which start-up refused. Anything else is a failure, and raises."""
    proposer, sizes = cell["proposer"], LAYOUTS[cell["parallelism"]]
    target, oracle = _target(cell["attention"], proposer)
    profile = {"strategies": {"graph_update": cell["update"]}, "graph": {"mode": cell["graph mode"], "sizes": [1, 4]}}
    profile["graph"]["token_sizes"] = [16, 64]
    target, oracle = WEIGHTS[cell["weights"]](target)[0], WEIGHTS[cell["weights"]](oracle)[1]
    if cell["weights"] == "int4 while loading":
        profile["weights"] = {"quantize": "int4"}
    if proposer != "none":
        profile["strategies"]["proposer"] = proposer
        profile["plugins"] = {proposer: {**_options(proposer), "tokens": 2, "adaptive": False}}
    flags = {
        "kv_cache_dtype": cell["KV cache"],
        "async_scheduling": cell["async"],
        "enable_prefix_caching": cell["prefix cache"],
        "enable_chunked_prefill": cell["chunking"],
        "max_num_batched_tokens": 64 if cell["chunking"] else 256,
    }
    profile["strategies"]["dispatch"] = cell["dispatch"]
    profile.setdefault("plugins", {})["cpu"] = {"shared_memory": cell["shared memory"]}
    spreads_experts = bool({"tp", "dp", "pcp"} & sizes.keys())
    if spreads_experts and (cell["EPLB"] or cell["dispatch"] == "all_to_all"):
        sizes = sizes | {"ep": True}
    if balances := spreads_experts and cell["EPLB"]:
        flags |= {"enable_eplb": True, "eplb_config": {"step_interval": 3, "num_redundant_experts": 2}}
    if proposer == "suffix":  # so that it finds drafts in random text
        flags["speculative_config"] = {"suffix_decoding_max_tree_depth": 1}
    # Blocks are large beside a state. An offloaded state is found only where the blocks of all groups end, as at 192.
    inputs = prompts(33, 1, 200 if cell["attention"] == "gdn" else 90)
    feature = FEATURES.get(cell["feature"], Feature)(oracle, cell)
    takes_transfers = cell["feature"] != "routed experts"  # vLLM computes a prefix again if it lacks its experts
    with ExitStack() as stack:
        try:
            if cell["PD"]:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                with spread(target, profile, sizes, kv_transfer_config=connector(folder, "kv_producer"), **flags) as e:
                    # A state cannot be cut short afterwards, so it must not have seen the last token.
                    e.generate([inputs[0][: 32 if cell["attention"] == "gdn" else None]], greedy(1))
                profile, flags["kv_transfer_config"] = decode_profile(profile), connector(folder, "kv_consumer")
            if cell["offloading"]:
                flags |= _offloading(flags.get("kv_transfer_config"))
            e = stack.enter_context(spread(target, profile, sizes, **flags, **feature.flags))
        except (ValueError, RuntimeError) as error:
            return refusal_in(error)
        feature.before(e)
        outputs = e.generate(inputs, greedy(8)) + e.generate(inputs[2:], greedy(3))
        if cell["attention"] == "gdn":  # if blocks differ in size, vLLM caches a state when a prompt comes again
            outputs[3:] = e.generate(inputs[2:], greedy(3))
        stats, prefix_hit = e.on_ranks("runner_stats"), outputs[3].num_cached_tokens > 0
        if cell["offloading"] and cell["prefix cache"] and takes_transfers:
            e.forget_prefixes()
            outputs += e.generate(inputs[2:], greedy(3))
            assert outputs[-1].num_cached_tokens > 0
        feature.check(e, outputs)
    feature.assert_right(oracle, outputs)
    assert cell["attention"] in stats[0]["plugins"]
    assert (outputs[0].num_cached_tokens == 32) == (cell["PD"] and takes_transfers)
    assert prefix_hit == cell["prefix cache"] or (prefix_hit and cell["offloading"])
    assert any(own["plugin_stats"].get("eplb", {}).get("rebalances") for own in stats) == balances
    assert bool(stats[0]["bytes_sent"]) == (spreads_experts and cell["shared memory"])
    assert any(own["graph_replays"] for own in stats) == (cell["graph mode"] != "none")
    assert any(own["drafted"] for own in stats) == (proposer != "none")
    return EQUAL
