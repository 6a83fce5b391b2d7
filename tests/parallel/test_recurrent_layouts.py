"""Recurrent layers on several ranks. Tensor ranks divide the states, and context ranks only the attention's cache."""

import pytest

from support.drafters import assert_drafts_match, record_drafts, recorded_drafts
from support.engines import greedy
from support.hybrid_drafters import HYBRID_PAIRS
from support.hybrids import HYBRIDS, tiny_hybrid
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.ranks import apart, spread

GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}
USUAL = [("qwen3_next", {"tp": 2, "ep": True}), ("kimi_linear", {"tp": 2, "dcp": 2})]
OTHERS = [
    *((family, {"tp": 2}) for family in HYBRIDS),
    *((family, {"pp": 2}) for family in ("qwen3_5", "kimi_linear", "nemotron_h", "granite4")),
    *((family, {"dp": 2, "ep": True}) for family in ("qwen3_5_moe", "nemotron_h")),
]


@pytest.mark.parametrize(("family", "sizes"), [*USUAL, *(slow(*case) for case in OTHERS)], ids=str)
@apart
def test_against_transformers(family, sizes):
    with spread(tiny_hybrid(family), GRAPHS, sizes) as e:
        assert_matches(tiny_hybrid(family), e.generate(prompts(1, 29, 150)))
        assert e.stats["graph_replays"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "granite4"])
@apart
def test_context_ranks_divide_the_keys_beside_prefix_hits(family):
    checkpoint, inputs = tiny_hybrid(family, num_key_value_heads=1), prompts(1, 29, 200)
    with spread(checkpoint, GRAPHS, {"tp": 2, "dcp": 2}, enable_prefix_caching=True) as e:
        assert_matches(checkpoint, outputs := e.generate(inputs) + e.generate(inputs[2:]))
    assert outputs[-1].num_cached_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mtp-qwen3_5_moe", "mtp-nemotron_h"])
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}, {"dp": 2, "ep": True}], ids=str)
@apart
def test_with_drafts(name, sizes):
    pair, hot = HYBRID_PAIRS[name](), {"temperature": 2.0, "seed": 11}
    with spread(pair.target, pair.profile(**GRAPHS), sizes) as e:
        record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(3, 70), greedy(70, **hot)), greedy=False)
        assert_drafts_match(pair, recorded_drafts(e), **hot, every=9)
        assert any(own["drafted"] > own["accepted"] > 0 for own in e.on_ranks("runner_stats"))


@apart
def test_prefill_context_ranks_are_refused():
    refusal = pytest.raises(Exception, match="'pcp' divides a request's tokens, but the recurrent layers")
    with refusal, spread(tiny_hybrid("qwen3_5"), GRAPHS, {"pcp": 2}):
        pass
