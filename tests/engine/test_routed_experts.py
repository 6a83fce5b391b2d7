"""The experts that each token chose, against transformers' routers."""

from support import drafters
from support.checkpoints import tiny
from support.drafters import HOT
from support.engines import engine, greedy
from support.oracle import prompts
from support.routing import assert_routed_alike

ROUTED = {"enable_return_routed_experts": True}
GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}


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
