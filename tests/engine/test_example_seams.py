"""The example's backend, format, proposers and attention, through real vLLM and against transformers."""

import pytest
import torch
from attrs import evolve

import runner_core
from runner_core.bridge.commands.planning import plan
from support import drafters, oracle
from support.checkpoints import VOCAB, random_model, tiny
from support.engines import arguments_for, engine, greedy, refused
from support.installing import installed_example
from support.int4 import grouped_int4
from support.marks import few_schedules_then_all
from support.oracle import assert_matches, prompts, reference_model
from support.quantized import rewritten


@pytest.fixture(autouse=True, scope="module")
def example():
    with installed_example():
        yield


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_4_bit_format_gives_the_results_of_its_dequantised_form(family):
    stored, restored = grouped_int4(tiny(family))
    with engine(stored) as e:
        assert_matches(restored, e.generate(prompts(3, 70), greedy(6)))
        weight = e.worker.get_model().model.layers[0].self_attn.o_proj.quant_method.linear.operand
        assert weight.values.nbytes == weight.outputs * weight.inputs // 2
        assert {"grouped_int4"} < set(e.stats["plugins"])
        assert "linear" not in e.stats["portable_operations"]
        assert e.stats["graph_replays"] > 0


@pytest.mark.parametrize("tensor", ["weight", "weight_scale", "weight_zero"])
def test_a_missing_tensor_of_the_format_is_named(tensor):
    name = f"model.layers.1.self_attn.k_proj.{tensor}"
    broken = rewritten(grouped_int4(tiny("llama"))[0], lambda tensors: tensors.pop(name))
    refused(rf"lacks tensors for .*qkv_proj.{tensor} \(its part k\)", broken)


def test_fused_layers_that_are_stored_differently_are_refused():
    refused("q_proj and .* stores them differently", grouped_int4(tiny("llama"), skip=("k_proj",))[0])


def test_a_layout_that_would_split_a_group_is_refused():
    stored, _ = grouped_int4(tiny("llama"), group=16)
    refused("intermediate_size of 80 into whole quantisation blocks of 16", stored, tensor_parallel_size=2)


def test_a_backend_with_one_kernel():
    with engine(tiny("deepseek_v32"), {"backend": "numpy"}) as e:
        assert_matches(tiny("deepseek_v32"), e.generate(prompts(3, 70), greedy(6)))
        assert e.stats["graph_replays"] > 0
        portable = set(e.stats["portable_operations"])
    assert {"latent_prolog", "select_tokens", "experts", "paged_attention"} <= portable
    assert "linear" not in portable


def test_explain_says_what_runs_its_portable_default():
    def reasons(model, backend):
        return plan(arguments_for(model, {"backend": backend})).portable_operations

    assert reasons(tiny("llama"), "cpu") == {}
    found = reasons(grouped_int4(tiny("llama"))[0], "numpy")
    assert "does not take some of this model's operands" in found["linear"]
    assert found["paged_attention"] == found["pick"] == "the backend has no kernel for it"
    assert "experts" not in found


def test_a_proposer_with_weights_of_its_own(tmp_path):
    model, heads = tiny("llama"), torch.randn(10, VOCAB, 64, generator=torch.Generator().manual_seed(0))
    torch.save(heads, tmp_path / "heads.pt")
    options = {"weights": tmp_path / "heads.pt", "tokens": 10, "adaptive": False}
    profile = {"strategies": {"proposer": "linear_heads"}, "plugins": {"linear_heads": options}}
    with engine(model, profile) as e, torch.no_grad():
        state, made = e.runner.state, []
        store = state.store_drafts

        def record(rows, drafts):
            for row, tokens in zip(rows, drafts.tokens.tolist(), strict=True):
                made.append((state.tokens[row, : state.computed[row]].long(), tokens))
            store(rows, drafts)

        state.store_drafts = record
        assert_matches(model, e.generate(prompts(3, 70), greedy(6)))
        assert e.stats["drafted_by_position"][9] > 0
        assert e.stats["memory"]["weights"] > heads.nbytes + sum(p.nbytes for p in reference_model(model).parameters())
        for history, tokens in made:
            hidden = reference_model(model).model(history[None]).last_hidden_state[0, -1]
            assert tokens == (heads @ hidden).argmax(1).tolist()
    options["tokens"] = 11
    refused(r"holds heads of shape \[10, ", model, profile)
    options["tokens"] = 17
    refused("'tokens' must be <= 16", model, profile)


def test_a_third_partys_proposer_gets_a_draft_model():
    pair = evolve(drafters.eagle(), proposer="long_eagle")
    with engine(pair.target, pair.profile(tokens=12, graph={"sizes": [2]})) as e:
        made = drafters.record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(3, 28), greedy(4)))  # the second's drafts enter a new block
        assert {len(drafts) for _, drafts in made} == {12}
        assert e.stats["draft_graph_replays"] > 0
    drafters.assert_drafts_match(pair, made, every=2)
    asked = {"method": "long_eagle", "model": pair.options["model"], "num_speculative_tokens": 13}
    refused("long_eagle proposer does not support more than 12 tokens", pair.target, speculative_config=asked)


def test_two_attention_plugins_share_a_model(monkeypatch):
    def streaming_mask(_, arguments, keywords):
        positions = torch.arange(keywords["hidden_states"].shape[1])
        hidden = (positions >= 4) & (positions <= positions[:, None] - 8)
        return arguments, {**keywords, "attention_mask": keywords["attention_mask"].masked_fill(hidden, -torch.inf)}

    changed = random_model("llama")
    changed.model.layers[1].self_attn.register_forward_pre_hook(streaming_mask, with_kwargs=True)
    with engine(tiny("llama"), {"strategies": {"attention": ["streaming", "gqa"]}}) as e:
        outputs = e.generate(prompts(3, 70))
        owners = {name: [layer.name for layer in own] for name, own in e.runner.target.model.layers_by_plugin.items()}
        assert e.stats["graph_replays"] > 0
        assert "visible_positions" in e.stats["portable_operations"]
    assert owners == {"streaming": ["model.layers.1.self_attn.attn"], "gqa": ["model.layers.0.self_attn.attn"]}
    with pytest.raises(AssertionError):
        assert_matches(tiny("llama"), outputs)
    monkeypatch.setattr(oracle, "reference_model", lambda *_: changed)
    assert_matches(None, outputs)


def test_the_kit_needs_the_reference_of_an_attention_that_changes_the_maths(monkeypatch):
    from runner_example.streaming import Streaming

    monkeypatch.setattr("runner_core.conformance.SHRINKING_SECONDS", 0)
    monkeypatch.delattr(Streaming, "reference_attention")
    with pytest.raises(AssertionError, match="has the logprobs"):
        runner_core.check("streaming")


@few_schedules_then_all
@pytest.mark.parametrize("name", ["streaming", "linear_heads", "long_eagle", "numpy"])
def test_it_conforms(name):
    runner_core.check(name)
