"""Every text family that both vLLM and transformers have, with each key of its config changed in turn."""

import pytest

from support.engines import engine, greedy
from support.families import tiny_checkpoint, variants
from support.oracle import assert_matches, logits_of, prompts
from support.ranks import apart, spread

pytestmark = pytest.mark.slow

OWN_CLASSES = [
    *("afmoe", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "ernie4_5_moe"),
    *("exaone4", "exaone_moe", "falcon", "gemma2", "gemma3_text", "gemma4_text", "glm4", "glm4_moe", "glm4_moe_lite"),
    *("glm_moe_dsa", "gpt2", "granite", "granitemoe", "granitemoeshared", "hy_v3", "hyperclovax", "llama"),
    *("minimax_m2", "ministral3", "mistral", "mixtral", "nemotron", "opt", "phimoe", "qwen2", "qwen3", "qwen3_moe"),
]
THROUGH_TRANSFORMERS = [
    *("apertus", "arcee", "cwm", "ernie4_5", "flex_olmo", "gemma", "glm", "gpt_bigcode", "gpt_neox", "gptj"),
    *("hunyuan_v1_dense", "hunyuan_v1_moe", "jais2", "kolibri1", "mellum", "modernbert-decoder", "olmo", "olmo2"),
    *("olmo3", "olmoe", "phi", "phi3", "qwen2_moe", "seed_oss", "smollm3", "stablelm", "starcoder2", "vaultgemma"),
]
LATENT = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"]
# Here it is transformers that ignores the key, in some layers or all, and we follow the key.
IGNORED_BY_TRANSFORMERS = {
    *((family, "rms_norm_eps") for family in LATENT),
    ("deepseek_v2", "norm_topk_prob"),
    ("gemma3_text", "rope:yarn_untruncated"),
}


def outcome(checkpoint, profile):
    try:
        with engine(checkpoint, profile, max_model_len=128, max_num_seqs=2) as e:
            assert_matches(checkpoint, e.generate(prompts(5, 75), greedy(4)))
    except AssertionError:
        return "wrong"
    except ValueError as refusal:
        return f"refused: {refusal}"
    return "right"


@pytest.mark.parametrize("family", OWN_CLASSES + THROUGH_TRANSFORMERS)
def test_a_family_is_right(family):
    assert outcome(tiny_checkpoint(family), {"graph": {"sizes": [2]}}) == "right"


@pytest.mark.parametrize("family", OWN_CLASSES)
def test_no_changed_key_gives_wrong_answers(family):
    outcomes = {}
    for name, changes in variants(family).items():
        try:
            logits_of(checkpoint := tiny_checkpoint(family, **changes), [3, 4, 5])
        except Exception:  # transformers has no such model, and says so in many ways
            continue
        outcomes[name] = outcome(checkpoint, {"graph": {"mode": "none"}})
    wrong = {(family, name) for name, result in outcomes.items() if result == "wrong"}
    assert wrong <= IGNORED_BY_TRANSFORMERS
    assert "right" in outcomes.values()


@pytest.mark.parametrize("family", ["qwen2_moe", "hunyuan_v1_moe", "kolibri1", "phimoe"])
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"dp": 2, "ep": True}, {"pp": 2}], ids=["tp", "dp-ep", "pp"])
@apart
def test_experts_with_each_kind_of_router_on_several_ranks(family, sizes):
    checkpoint = tiny_checkpoint(family)
    with spread(checkpoint, {"graph": {"sizes": [2]}}, sizes) as e:
        assert_matches(checkpoint, e.generate(prompts(5, 75), greedy(4)))
