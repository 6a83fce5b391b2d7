"""VLLM_BATCH_INVARIANT=1 on several ranks."""

import os

import pytest

from support.checkpoints import tiny
from support.invariance import Trial
from support.ranks import apart, spread

GRAPHS = {"graph": {"sizes": [3], "token_sizes": [64]}}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek_v32", {"tp": 2, "dcp": 2, "ep": True}),
        ("deepseek_v3", {"pcp": 2, "ep": True}),
        ("llama", {"tp": 4}),
    ],
    ids=str,
)
@apart
def test_batches_and_scoring(family, sizes):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    with spread(tiny(family), GRAPHS, sizes, dtype="bfloat16", enable_prefix_caching=True) as e:
        trial = Trial(e)
        assert not trial.differing(e)
        assert not trial.scored_differently(e)


@apart
def test_moving_experts_is_refused():
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    refusal = pytest.raises(RuntimeError, match="cannot be promised with --enable-eplb")
    with refusal, spread(tiny("qwen3_moe"), GRAPHS, {"tp": 2, "ep": True}, enable_eplb=True):
        pass
