"""Models with recurrent layers, against transformers. Unwritten pages hold NaN, so a wrong state shows at once."""

import pytest

from runner_core.versions import installed_vllm
from support.drafters import assert_drafts_match, record_drafts
from support.engines import SAMPLER_STEPS, engine, greedy, refused
from support.hybrid_drafters import HYBRID_PAIRS
from support.hybrids import HYBRIDS, tiny_hybrid
from support.marks import slow, slow_but
from support.oracle import assert_matches, assert_rounds_like, prompts
from support.rounded_cache import with_rounded_cache

GRAPHS = {"graph": {"sizes": [4], "token_sizes": [64]}}
HOT = {"temperature": 2.0, "seed": 11}  # the shared noise makes a random drafter agree with its target
LENGTHS = 1, 3, 29, 150  # the first two are shorter than the convolution, and the last takes three steps


def sharing_a_prefix():
    common, *tails = prompts(130, 1, 5, 30)
    return [common + tail for tail in tails]


@pytest.mark.parametrize("family", slow_but(HYBRIDS, "qwen3_next", "qwen3_5", "kimi_linear", "nemotron_h", "granite4"))
@pytest.mark.parametrize("backend", ["cpu", slow("reference")])
def test_chunks_and_prefix_hits(family, backend):
    with engine(tiny_hybrid(family), {**GRAPHS, "backend": backend}, enable_prefix_caching=True) as e:
        assert_matches(tiny_hybrid(family), e.generate(prompts(*LENGTHS)))
        assert_matches(tiny_hybrid(family), outputs := e.generate(sharing_a_prefix()) + e.generate(sharing_a_prefix()))
        stats = e.stats
    assert all(output.num_cached_tokens > 0 for output in outputs[3:])
    assert stats["graph_replays"] > 0
    has_prefill_graphs = backend == "cpu" and family != "kimi_linear"  # `mla` prefers none
    assert set(stats["eager_steps"]) == (set() if has_prefill_graphs else {"prefill"})
    assert backend == "reference" or set(stats["portable_operations"]) <= {*SAMPLER_STEPS, "read_keys"}


@pytest.mark.parametrize("family", ["qwen3_5", slow("mamba2")])
@pytest.mark.parametrize(
    ("mode", "update"),
    [("piecewise", "static_buffers"), slow("none", "static_buffers"), ("full_decode_only", "host_params")],
)
def test_graph_modes_without_prefix_caching(family, mode, update):
    profile = {"strategies": {"graph_update": update}, "graph": {**GRAPHS["graph"], "mode": mode}}
    with engine(tiny_hybrid(family), profile, enable_prefix_caching=False) as e:
        assert_matches(tiny_hybrid(family), e.generate(prompts(*LENGTHS)))
        assert (e.stats["graph_replays"] > 0) == (mode != "none")


def test_verifying_a_graph_applies_no_token_twice():
    pair = HYBRID_PAIRS["mtp-qwen3_5"]()
    with engine(pair.target, pair.profile(graph={**GRAPHS["graph"], "verify": 1})) as e:
        assert_matches(pair.oracle, e.generate(prompts(*LENGTHS)))


def test_a_hit_inside_a_block():
    checkpoint, [prompt] = tiny_hybrid("qwen3_5"), prompts(78)
    flags = {"enable_prefix_caching": True, "block_size": 64, "prefix_match_unit": 8}
    with engine(checkpoint, GRAPHS, **flags) as e:
        e.generate([prompt])
        assert_matches(checkpoint, outputs := e.generate([[*prompt, 5, 6], [*prompt, 7]]))
    assert [output.num_cached_tokens for output in outputs] == [72, 72]


@pytest.mark.parametrize("caching", [True, slow(False)])
def test_preemption_passes_pages_between_states_and_keys(caching):
    checkpoint = tiny_hybrid("granite4", num_experts_per_tok=6)  # among so many tokens, some choice would be a near tie
    with engine(checkpoint, GRAPHS, enable_prefix_caching=caching, num_gpu_blocks_override=14) as e:
        assert_matches(checkpoint, e.generate(prompts(*[20] * 6, seed=3), greedy(120)))
        assert e.stats["preemptions"] > 0


def test_a_page_is_zeroed_before_it_takes_keys():
    """Our kernels read no unwritten slot, so the outputs would not show this. A vendor's may."""
    with engine(tiny_hybrid("granite4"), {"graph": {"mode": "none"}}) as e:
        e.add("short", [5, 6, 7])
        e.step()
        scheduler = e.llm.llm_engine.engine_core.engine_core.scheduler
        [request] = scheduler.requests
        groups = zip(e.worker._groups, scheduler.kv_cache_manager.get_block_ids(request), strict=True)
        taken = [pages[ids] for group, ids in groups if not group.holds_states for pages in group.pages.values()]
    assert taken
    assert all(pages.any() and pages.isfinite().all() for pages in taken)


@pytest.mark.parametrize("name", slow_but(HYBRID_PAIRS, "mtp-qwen3_next", "mtp-nemotron_h"))
@pytest.mark.parametrize(("overlapped", "caching"), [(True, True), slow(False, True), slow(True, False)])
def test_a_rejected_draft_leaves_no_trace(name, overlapped, caching):
    pair, inputs = HYBRID_PAIRS[name](), prompts(*LENGTHS[:3], 70)
    flags = {"async_scheduling": overlapped, "enable_prefix_caching": caching}
    with engine(pair.target, pair.profile(**GRAPHS), **flags) as e:
        made = record_drafts(e)
        outputs = e.generate(inputs, greedy(140, **HOT))
        assert_matches(pair.oracle, outputs, greedy=False)
        assert_drafts_match(pair, made, **HOT, every=11)
        # These start from states that were stored while drafts were verified.
        texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
        assert_matches(pair.oracle, again := e.generate(texts, greedy(3)))
        stats = e.stats
    # With some drafters, a hit on vLLM 0.35 ends within the prompt.
    assert not caching or again[-1].num_cached_tokens > (0 if installed_vllm() == "0.35" else len(inputs[-1]))
    assert stats["drafted"] > stats["accepted"] > 0


@pytest.mark.parametrize("family", ["qwen3_5", slow("mamba2")])
def test_steps_with_and_without_ngram_drafts(family):
    inputs = [prompt * 4 for prompt in prompts(5, 9, 20, vocab=8)]
    with engine(tiny_hybrid(family), {**GRAPHS, "strategies": {"proposer": "ngram"}}, enable_prefix_caching=True) as e:
        assert_matches(tiny_hybrid(family), e.generate(inputs, greedy(150)))
        assert e.stats["drafted"] > e.stats["accepted"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
@pytest.mark.parametrize("kind", ["fp8", "int8_per_token_head"])
def test_beside_an_8_bit_cache(family, kind):
    checkpoint = tiny_hybrid(family)
    with engine(checkpoint, GRAPHS, kv_cache_dtype=kind) as e:
        assert_rounds_like(with_rounded_cache(checkpoint, kind), checkpoint, e.generate(prompts(*LENGTHS)))


@pytest.mark.parametrize(
    ("profile", "flags", "message"),
    [
        ({"strategies": {"attention": ["gqa"]}}, {}, "none of the plugins .* supports recurrent_layers"),
        ({}, {"use_replayssm": True}, "replayssm"),
    ],
)
def test_what_cannot_work_is_refused(profile, flags, message):
    refused(message, tiny_hybrid("nemotron_h"), profile, **flags)


def test_a_block_as_large_as_a_step_leaves_room_for_a_draft_models_slot():
    pair = HYBRID_PAIRS["draft_model-qwen3_5"]()
    with engine(pair.target, pair.profile(), block_size=64, max_num_batched_tokens=64, enable_prefix_caching=True) as e:
        assert e.worker.cache_config.block_size == 64
        e.add("long", prompts(150)[0], greedy(4))
        finished = e.step(20)
    assert len(finished) == 1
    assert_matches(pair.oracle, finished)


def test_a_recurrent_draft_model_is_refused():
    profile = {"strategies": {"proposer": "draft_model"}, "plugins": {"draft_model": {"model": tiny_hybrid("lfm2")}}}
    refused("recurrent layers|Mamba-style", tiny_hybrid("qwen3_5"), profile)


def test_kimis_hybrid_is_refused_on_the_older_vllm(monkeypatch):
    monkeypatch.setattr("runner_core.bridge.config.model_limits.installed_vllm", lambda: "0.35")
    refused("KimiLinearForCausalLM with vLLM 0.35; install 0.36", tiny_hybrid("kimi_linear"))
