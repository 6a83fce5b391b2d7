"""The experts that each token chose, against transformers' routers."""

import pytest

from support import drafters
from support.checkpoints import tiny
from support.drafters import HOT
from support.engines import engine, greedy
from support.marks import slow
from support.oracle import prompts
from support.ranks import apart, spread
from support.routing import assert_routed_alike

ROUTED = {"enable_return_routed_experts": True}
GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}
BALANCED = {"enable_eplb": True, "eplb_config": {"step_interval": 2, "num_redundant_experts": 4, "use_async": False}}


def test_chunks_prefix_hits_and_a_later_start():
    with engine(tiny("qwen3_moe"), GRAPHS, **ROUTED) as e:
        outputs = e.generate(prompts(75, 9)) + e.generate(prompts(75))
        assert outputs[-1].num_cached_tokens == 64
        assert_routed_alike(tiny("qwen3_moe"), outputs)
        assert_routed_alike(
            tiny("qwen3_moe"), e.generate(prompts(75), greedy(routed_experts_prompt_start=70)), first=70
        )


def test_rejected_drafts_and_the_drafters_experts_are_left_out():
    pair = drafters.mtp("deepseek_v3")
    with engine(pair.target, pair.profile(adaptive=True, **GRAPHS), async_scheduling=True, **ROUTED) as e:
        assert_routed_alike(pair.oracle, e.generate(prompts(75, 9), greedy(30, **HOT)))
        assert e.stats["drafted"] > e.stats["accepted"] > 0


@pytest.mark.parametrize("sizes", [{"tp": 2}, slow({"tp": 2, "dp": 2})], ids=str)
@apart
def test_they_are_experts_and_not_a_balancers_slots(sizes):
    profile = GRAPHS | {"experts": {"shared": "data_parallel"}}
    with spread(tiny("deepseek_v3"), profile, sizes | {"ep": True}, **ROUTED, **BALANCED) as e:
        assert_routed_alike(tiny("deepseek_v3"), e.generate(prompts(75, 9)))
        assert e.stats["plugin_stats"]["eplb"]["moved_experts"]
