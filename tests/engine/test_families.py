"""Text families against transformers, and those on vLLM's own classes with each key of their config changed."""

import pytest

from support.engines import engine, greedy
from support.families import MULTIPLIERS, OWN_CLASSES, tiny_checkpoint, variants
from support.marks import slow
from support.oracle import assert_matches, logits_of, prompts
from support.ranks import apart, spread
from support.verdicts import RIGHT, judge, verdicts

MAIN = [
    *("deepseek_v3", "gemma3_text", "gemma4_text", "glm4_moe", "gpt_oss", "granitemoehybrid", "llama4_text"),
    *("minimax_m2", "mixtral", "nemotron_h", "phi3", "qwen3_5_moe_text"),
]
MORE = ["cohere", "glm4", "olmo2", "qwen3_5_text", "smollm3"]
WITH_CALLBACKS = {"gemma4_text"}  # it compares integers, to mask its embeddings for each layer
LATENT = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"]
# Here it is transformers that ignores the key, in some layers or all, and we follow the key.
IGNORED_BY_TRANSFORMERS = {
    *((family, "rms_norm_eps") for family in (*LATENT, "kimi_linear", "minicpm3", "zamba2")),
    ("deepseek_v2", "norm_topk_prob"),
    ("lfm3", "rope:partial"),
    *((family, "rope:yarn_untruncated") for family in ("gemma3_text", "gemma3n_text", "laguna")),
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


@pytest.mark.parametrize("family", [*MAIN, *map(slow, MORE)])
def test_a_main_family_is_right_and_has_no_python_in_its_graphs(family):
    """`make families` does the same for all."""
    results = {(verdict.result, bool(verdict.callbacks)) for verdict in verdicts(family)}
    assert results == {(RIGHT, family in WITH_CALLBACKS)}


@pytest.mark.parametrize(
    ("family", "changes"), [("granite", MULTIPLIERS), ("granitemoe", MULTIPLIERS), ("cohere", {"use_qk_norm": True})]
)
def test_multipliers_and_a_familys_own_norms_need_no_python(family, changes):
    verdict = judge(family, **changes)
    assert (verdict.result, verdict.code, verdict.callbacks) == (RIGHT, "vLLM", 0)


@pytest.mark.slow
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
    assert sorted(name for _, name in wrong - IGNORED_BY_TRANSFORMERS) == []
    assert "right" in outcomes.values()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_moe", "hunyuan_v1_moe", "kolibri1", "phimoe"])
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"dp": 2, "ep": True}, {"pp": 2}], ids=["tp", "dp-ep", "pp"])
@apart
def test_experts_with_each_kind_of_router_on_several_ranks(family, sizes):
    checkpoint = tiny_checkpoint(family)
    with spread(checkpoint, {"graph": {"sizes": [2]}}, sizes) as e:
        assert_matches(checkpoint, e.generate(prompts(5, 75), greedy(4)))


@pytest.mark.slow
@apart
def test_a_norm_in_transformers_code_gathers_a_row_that_ranks_divide():
    checkpoint = tiny_checkpoint("olmo2")
    with spread(checkpoint, {"graph": {"sizes": [2]}}, {"tp": 2}) as e:
        assert_matches(checkpoint, e.generate(prompts(5, 75), greedy(4)))
