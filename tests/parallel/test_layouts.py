"""Every layout gives transformers' tokens and logprobs, and every drafter its own uncached drafts."""

import pytest
import torch

from support.checkpoints import tiny
from support.drafters import assert_drafts_match, record_drafts, recorded_drafts, served
from support.engines import greedy
from support.marks import slow
from support.oracle import assert_as_close_as_transformers, assert_matches, prompts
from support.ranks import apart, spread

# Shorter than the number of ranks, just past one rank's turn, uneven, and longer than a chunk.
LENGTHS = 1, 3, 17, 45, 100
FULL, PIECEWISE = ({"graph": {"mode": mode, "token_sizes": [16, 64]}} for mode in ("full", "piecewise"))
HOST_PARAMS = {"strategies": {"graph_update": "host_params"}}
UNFUSED = {"plugins": {"mla": {"fused_prolog": False}}}
WHOLE_SHARED = {"experts": {"shared": "data_parallel"}}
SYNC = {"async_scheduling": False}


def case(name, sizes, profile=None, flags=None):
    label = "-".join([name, *(f"{axis}{int(size)}" for axis, size in sizes.items())])
    return pytest.param(name, sizes, profile or {}, flags or {}, id=label)


# Each axis at least once, and each attention plugin with context parallelism.
FAST = [
    case("llama", {"tp": 2}),
    case("qwen3_moe", {"tp": 2, "ep": True}, FULL),
    case("llama_mqa", {"tp": 2, "dcp": 2}, HOST_PARAMS),
    case("mtp-sfa", {"tp": 2, "dcp": 2, "interleave": 4}, flags=SYNC),
    case("gemma2", {"pcp": 2}, PIECEWISE),
    case("mtp-mla", {"pcp": 2, "dcp": 2}, UNFUSED | HOST_PARAMS),
    case("eagle", {"pp": 2}),
    case("mtp-mla", {"dp": 2, "ep": True}),
    case("dflash", {"tp": 2}),
    case("mtp-shared-index", {"pcp": 2}),
]
SLOW = [
    case("mtp-mla", {"tp": 2}, WHOLE_SHARED),
    case("mtp-mla", {"tp": 2, "dcp": 2, "interleave": 16}),
    case("gqa-drafts-for-mla", {"tp": 2, "dcp": 2}),
    case("eagle", {"pcp": 2}),
    case("mtp-mla", {"pcp": 2}),
    case("mtp-sfa", {"pcp": 2, "ep": True}, FULL),
    case("eagle", {"pcp": 2, "dcp": 2, "interleave": 2}),
    case("gemma3", {"pcp": 2, "dcp": 2}),
    case("glm_dsa", {"pcp": 2, "dcp": 2}),
    case("mtp-sfa", {"tp": 2, "pcp": 2, "dcp": 4}),
    case("llama", {"pcp": 4, "dcp": 4, "interleave": 8}),
    case("llama", {"pp": 2}, flags=SYNC),
    case("mtp-mla", {"pp": 2}),
    case("mtp-sfa", {"pp": 2}, flags=SYNC),
    case("eagle3", {"pp": 3}),
    case("eagle-for-mla", {"pp": 2}),
    case("llama", {"dp": 2}),
    case("deepseek_v32", {"dp": 2}, PIECEWISE),
    case("mtp-mla", {"dp": 2, "pcp": 2, "ep": True}),
    case("mtp-mla", {"dp": 2, "tp": 2, "dcp": 2, "ep": True}),
    case("mtp-mla", {"dp": 2, "pp": 2, "ep": True}),
    case("draft_model", {"pp": 2, "pcp": 2}),
    case("deepseek_v3", {"tp": 2, "pcp": 2, "dcp": 2}, {"backend": "reference"}),
    case("dflash", {"pp": 2}),
    case("dflash", {"pcp": 2, "dcp": 2}, PIECEWISE),
    case("dspark-for-mla", {"tp": 2, "dcp": 2}),
    case("mtp-3-layers", {"tp": 2, "dcp": 2}),
    case("mtp-3-layers", {"pcp": 2}),
    case("mtp-3-layers", {"pp": 2}),
    case("mtp-shared-index", {"tp": 2, "dcp": 2}, PIECEWISE),
    case("mtp-shared-index", {"pcp": 2, "dcp": 2}),
]


@pytest.mark.parametrize(
    ("name", "sizes", "extra", "flags"),
    [*FAST, *(pytest.param(*each.values, id=each.id, marks=pytest.mark.slow) for each in SLOW)],
)
@apart
def test_a_layout_changes_nothing(name, sizes, extra, flags):
    pair, profile = served(name)
    profile = profile | {key: value | profile.get(key, {}) if key in profile else value for key, value in extra.items()}
    if "host_params" in str(extra):
        profile["strategies"]["graph_update"] = "host_params"
    with spread(pair.target, profile, sizes, **flags) as e:
        record_drafts(e)
        outputs = e.generate(prompts(*LENGTHS), [greedy(count) for count in (20, 16, 3, 6, 8)])
        again = e.generate([prompts(*LENGTHS)[-1]], greedy(4))
        assert_matches(pair.oracle, outputs + again)
        assert again[0].num_cached_tokens > 0
        drawn_in_graphs = e.tokens(prompts(*LENGTHS)[:2], greedy(4, logprobs=None))
        assert drawn_in_graphs == [list(output.outputs[0].token_ids[:4]) for output in outputs[:2]]
        if pair.proposer:
            assert_drafts_match(pair, recorded_drafts(e), every=4)
        stats = e.on_ranks("runner_stats")
    assert all(own["graph_replays"] > 0 for own in stats)
    assert any(own["draft_graph_replays"] for own in stats) == bool(pair.proposer)
    assert all({"pcp", "dcp"} & set(own["plugins"]) == {"pcp", "dcp"} & set(sizes) for own in stats)


@pytest.mark.parametrize("sizes", [{"tp": 2, "dcp": 2}, slow({"pcp": 2})], ids=["dcp", "pcp"])
@apart
def test_expanded_prefill_in_chunks_beside_decodes(sizes):
    """The prompt is long enough for mla to expand its keys, and its context needs several workspaces."""
    model, profile = tiny("deepseek_v3"), {"plugins": {"mla": {"workspace_tokens": 32}}}
    with spread(model, profile, sizes, max_num_seqs=2, max_num_batched_tokens=128) as e:
        e.on_ranks(_count_expansions)
        assert_matches(model, e.generate(prompts(2, 240), greedy(8)))
        assert min(e.on_ranks(lambda worker: len(worker.runner.expansions))) > 4


def _count_expansions(worker):
    backend, worker.runner.expansions = worker.selection.backend, []
    attention = backend.attention
    backend.attention = lambda *arguments: worker.runner.expansions.append(1) or attention(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"pcp": 2, "dcp": 2}, {"pp": 2}], ids=["cp", "pp"])
@apart
def test_preemption_and_sampling_options(sizes):
    pair, profile = served("mtp-mla")
    inputs, options = prompts(20, 21, 22, 23, 24, 25), {"temperature": 1.0, "seed": 5, "presence_penalty": 0.5}
    with spread(pair.target, profile, sizes, num_gpu_blocks_override=10 // sizes.get("dcp", 1), max_model_len=96) as e:
        assert_matches(pair.oracle, e.generate(inputs, greedy(30)))
        sampled = e.tokens(inputs, greedy(30, **options))
        assert e.stats["preemptions"] > 0
    with spread(pair.target) as alone:
        assert sampled == alone.tokens(inputs, greedy(30, **options))


@pytest.mark.slow
@apart
def test_16_bits_lose_no_more_than_transformers_does():
    with spread(tiny("llama"), None, {"pcp": 2, "dcp": 2}, dtype="bfloat16") as e:
        assert_as_close_as_transformers(tiny("llama"), e.generate(prompts(*LENGTHS)), torch.bfloat16, factor=1.4)
