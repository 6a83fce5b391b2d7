"""LoRA adapters, against PEFT."""

import shutil
from pathlib import Path

import pytest
from torch.nn import Linear

from support import drafters
from support.adapters import LORA, adapter, assert_mixed_batch_matches, changed
from support.checkpoints import new_folder, tiny
from support.compressed import compressed
from support.engines import engine, greedy, refused
from support.families import tiny_checkpoint
from support.hybrids import tiny_hybrid
from support.marks import slow_but
from support.oracle import assert_matches, logits_of, prompts, reference_model
from support.quantized import WHOLE_GROUPS

ATTENTION = r".*self_attn\.[qv]_proj"


def cause_of(e, request):
    failed, bare = e.generate(prompts(70, 9), greedy(3), lora_request=[request, None])
    assert_matches(tiny("llama"), [bare])
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    return failed.outputs[0].stop_reason


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def e():
        with engine(tiny("llama"), **LORA) as running:
            yield running

    def test_more_adapters_than_slots_share_batches_in_native_graphs(self, e):
        model, patterns = tiny("llama"), {"rank_pattern": (("q_proj", 13),), "alpha_pattern": (("v_proj", 5),)}
        adapters = [
            adapter(model),
            adapter(model, 1, ATTENTION, 3, **patterns),
            adapter(model, 2, r=16, use_rslora=True),
        ]
        assert_mixed_batch_matches(e, model, adapters)
        assert_mixed_batch_matches(e, model, adapters[::-1])
        stats = e.stats
        assert (stats["eager_steps"], stats["graph_callbacks"]) == ({}, 0)
        assert stats["plugin_stats"]["lora"]["slot_changes"] > 3

    def test_the_memory_plan_counts_the_slots_once(self, e):
        layers = [layer for layer in reference_model(tiny("llama")).model.layers.modules() if isinstance(layer, Linear)]
        values = LORA["max_loras"] * LORA["max_lora_rank"] * sum(sum(layer.weight.shape) for layer in layers)
        assert e.stats["memory"]["weight_copies"] >= 4 * values
        assert e.stats["memory"]["plugin_scratch"] == 0

    def test_loading_pinning_and_unloading_while_a_request_runs(self, e):
        calls, adapters = e.llm.llm_engine, [adapter(tiny("llama"), seed) for seed in range(10, 14)]
        prompt = {"type": "token", "prompt_token_ids": prompts(9)[0]}
        calls.add_request("running", prompt, greedy(), lora_request=adapters[0].request())
        e.step(3)
        assert calls.remove_lora(adapters[0].id)
        assert not calls.remove_lora(adapters[0].id)
        for each in adapters[1:]:
            assert calls.add_lora(each.request())
            assert calls.pin_lora(each.id)
        assert calls.list_loras() == {each.id for each in adapters[1:]}
        with pytest.raises(ValueError, match="all 3 loaded adapters are pinned"):
            calls.add_lora(adapters[0].request())
        assert_matches(adapters[0].oracle, e.drain())
        assert all(calls.remove_lora(each.id) for each in adapters[1:])

    @pytest.mark.parametrize("how", ["load in place", "unload", "with the request"])
    def test_a_file_that_is_overwritten_leaves_no_stale_prefix(self, e, how):
        old, new, inputs = adapter(tiny("llama"), 20), adapter(tiny("llama"), 21), prompts(40)
        same = {"lora_path": changed(old), "lora_name": how, "lora_int_id": 100 + len(how)}
        assert_matches(old.oracle, e.generate(inputs, lora_request=old.request(**same)))
        shutil.copytree(new.folder, same["lora_path"], dirs_exist_ok=True)
        if how == "load in place":
            e.llm.llm_engine.add_lora(old.request(**same, load_inplace=True))
        if how == "unload":
            e.llm.llm_engine.remove_lora(same["lora_int_id"])
        request = old.request(**same, load_inplace=how == "with the request")
        assert_matches(new.oracle, e.generate(inputs, lora_request=request))

    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda _: adapter(tiny("llama"), r=17).folder, "rank 17 is greater than max_lora_rank 16"),
            (lambda _: adapter(tiny("llama", hidden_size=32)).folder, r"has \d+ inputs and \d+ outputs in this model"),
            (lambda _: adapter(tiny("llama", num_hidden_layers=3)).folder, r"changes model.layers.2.\S+, for which"),
            (lambda _: adapter(tiny("llama"), 0, "lm_head").folder, "changes lm_head"),
            (lambda _: adapter(tiny("llama"), 0, ".*embed_tokens").folder, r"changes \S+embed_tokens"),
            (lambda good: changed(good, use_dora=True), "DoRA"),
            (lambda good: changed(good, lambda tensors: tensors.popitem()), "only one of lora_A and lora_B"),
            (lambda good: changed(good, lambda tensors: tensors[min(tensors)].mul_(float("inf"))), "not finite"),
            (lambda good: changed(good, dict.clear), "no tensors"),
            (lambda good: str(Path(good.folder, "absent")), "No such file"),
        ],
    )
    def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(self, e, make, message):
        good = adapter(tiny("llama"))
        request = good.request(lora_path=make(good), lora_name=message, lora_int_id=1000 + sum(message.encode()))
        with pytest.raises(ValueError, match=message):
            e.llm.llm_engine.add_lora(request)
        assert "cannot be used" in cause_of(e, request)

    def test_a_request_whose_adapter_failed_leaves_no_prefix_of_the_bare_model(self, e):
        good = adapter(tiny("llama"))
        request = good.request(lora_path=str(folder := new_folder()), lora_name="late", lora_int_id=99)
        assert "No such file" in cause_of(e, request)
        shutil.copytree(good.folder, folder, dirs_exist_ok=True)
        assert_matches(good.oracle, e.generate(prompts(70), lora_request=request))


MODELS = {
    "mla": lambda: tiny("deepseek_v3"),
    "mla without a query rank": lambda: tiny("deepseek_v2_lite"),
    "sfa": lambda: tiny("deepseek_v32"),
    "gdn": lambda: tiny_hybrid("qwen3_5_moe"),
    "gemma3": lambda: tiny("gemma3"),
    "phi3": lambda: tiny_checkpoint("phi3"),
    "granite": lambda: tiny_checkpoint("granite"),
}


@pytest.mark.parametrize("name", slow_but(MODELS, "mla", "gdn"))
def test_other_kinds_of_layer(name):
    """Decode graphs absorb the latent's projection, and the eager prefill expands it."""
    model = MODELS[name]()
    with engine(model, {"graph": {"mode": "full_decode_only", "sizes": [4]}}, **LORA) as e:
        assert_mixed_batch_matches(e, model, [adapter(model), adapter(model, 1, r=5)])


def test_the_portable_operation_and_the_unfused_prolog():
    model, profile = tiny("deepseek_v3"), {"backend": "reference", "graph": {"mode": "piecewise", "token_sizes": [64]}}
    with engine(model, profile, **LORA) as e:
        assert_mixed_batch_matches(e, model, [adapter(model), adapter(model, 1, r=5)])


def test_a_layer_that_would_ignore_its_adapter_is_refused():
    model = tiny("deepseek_v32")
    with engine(model, enforce_eager=True, **LORA) as e, pytest.raises(ValueError, match=r"changes \S+indexer.wq_b"):
        e.llm.llm_engine.add_lora(adapter(model, 0, ".*wq_b").request())


def test_quantised_weights():
    served, twin = compressed(tiny("deepseek_v3", **WHOLE_GROUPS), "w4a16_zero_points")
    with engine(served, {"graph": {"sizes": [4], "token_sizes": [64]}}, **LORA) as e:
        assert_mixed_batch_matches(e, twin, [adapter(twin)])


def test_drafts_are_verified_with_the_adapter():
    pair = drafters.mtp("deepseek_v3")
    with engine(pair.target, pair.profile(graph={"sizes": [4]}), async_scheduling=True, **LORA) as e:
        assert_mixed_batch_matches(e, pair.oracle, [adapter(pair.oracle), adapter(pair.oracle, 1, r=5)])
        # With the same noise, a random drafter often agrees with its target.
        own, [prompt], earlier = adapter(pair.oracle), prompts(20), e.stats["accepted"]
        [output] = e.generate([prompt], greedy(24, **drafters.HOT), lora_request=own.request())
        answer = list(output.outputs[0].token_ids)
        drafters.assert_sampled_from(
            logits_of(own.oracle, prompt + answer[:-1]), answer, **drafters.HOT, tolerance=1e-3
        )
        assert e.stats["accepted"] > earlier


def test_flags_for_layers_without_adapters_are_refused():
    refused("--enable-lora-embedding-modules", tiny("llama"), enable_lora_embedding_modules=True, **LORA)
