"""LoRA, images, pooling, new weights and routed experts on several ranks."""

import pytest
from vllm.exceptions import VLLMValidationError

from support.adapters import LORA, adapter, assert_mixed_batch_matches, changed
from support.checkpoints import tiny
from support.images import IMAGE_FLAGS, assert_answers_match, tiny_vision
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.pooling import POOLING, assert_all_close, decoder, last_state_of, pooled
from support.quantized import rewritten
from support.ranks import apart, spread
from support.routing import assert_routed_alike
from support.updates import SLEEP, perturbed, reload

GRAPHS = {"graph": {"sizes": [4], "token_sizes": [64]}}
ROUTED = {"enable_return_routed_experts": True}
BALANCED = {"enable_eplb": True, "eplb_config": {"step_interval": 2, "num_redundant_experts": 4, "use_async": False}}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama_mqa", {"tp": 2}),
        slow("deepseek_v3", {"tp": 2, "dcp": 2}),
        slow("deepseek_v3", {"pp": 2}),
        slow("deepseek_v3", {"pcp": 2}),
        slow("deepseek_v3", {"tp": 2, "dp": 2, "ep": True}),
    ],
    ids=str,
)
@apart
def test_adapters(family, sizes):
    model, profile = (
        tiny(family),
        {"graph": {"sizes": [4]}, "experts": {"shared": "data_parallel"} if "dp" in sizes else {}},
    )
    with spread(model, profile, sizes, **LORA | {"max_loras": 3}) as e:
        assert_mixed_batch_matches(e, model, [adapter(model), adapter(model, 1, r=5)])
        # Under PP, only the first stage has the layer that is at fault.
        broken = changed(adapter(model), lambda tensors: tensors.pop(min(tensors)))
        request, cause = [adapter(model, 2).request(lora_path=broken)], "only one of lora_A and lora_B"
        if "dp" in sizes:  # vLLM then loads an adapter on every replica before it accepts the request
            with pytest.raises(VLLMValidationError, match=cause):
                e.generate(prompts(9), lora_request=request)
        else:
            [failed] = e.generate(prompts(9), lora_request=request)
            assert cause in failed.outputs[0].stop_reason


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3_vl", {"tp": 2}), slow("qwen3_vl", {"pcp": 2}), slow("gemma3", {"pp": 2})], ids=str
)
@apart
def test_images(family, sizes):
    with spread(tiny_vision(family).checkpoint, GRAPHS, sizes, **IMAGE_FLAGS) as e:
        assert_answers_match(e, tiny_vision(family))


@pytest.mark.slow
@apart
def test_context_parallelism_is_refused_where_an_images_tokens_see_each_other():
    with pytest.raises(Exception, match="attends both ways within an image"):
        spread(tiny_vision("gemma3").checkpoint, GRAPHS, {"pcp": 2}, **IMAGE_FLAGS).__enter__()


@pytest.mark.parametrize("sizes", [{"pp": 2}, slow({"tp": 2}), slow({"pcp": 2})], ids=str)
@apart
def test_pooling(sizes):
    with spread(decoder("llama"), GRAPHS, sizes, **POOLING) as e:
        assert_all_close(pooled(e, "embed"), last_state_of(tiny("llama")))


@pytest.mark.parametrize("sizes", [{"tp": 2, "ep": True}, slow({"pp": 2})], ids=str)
@apart
def test_sleep_and_new_weights(sizes):
    """Under EP, experts have moved before the reload."""
    old, balancing = tiny("deepseek_v3"), {"step_interval": 2, "num_redundant_experts": 2, "use_async": False}
    flags = {"enable_eplb": True, "eplb_config": balancing} if "ep" in sizes else {}
    new = perturbed(old)
    with spread(old, GRAPHS, sizes, **SLEEP, **flags) as e:
        e.generate(prompts(70, 9))
        assert not flags or e.stats["plugin_stats"]["eplb"]["moved_experts"]
        # Under PP, only the first stage misses it.
        with pytest.raises(Exception, match="lacks tensors"):
            reload(e, weights_path=rewritten(new, lambda tensors: tensors.pop("model.embed_tokens.weight")))
        e.llm.sleep(1)
        e.llm.wake_up()
        assert_matches(old, e.generate(prompts(70, 9)))
        reload(e, weights_path=new)
        assert_matches(new, e.generate(prompts(70, 9)))


@pytest.mark.parametrize("sizes", [{"tp": 2}, slow({"tp": 2, "dp": 2})], ids=str)
@apart
def test_routed_experts_are_experts_and_not_a_balancers_slots(sizes):
    profile = GRAPHS | {"experts": {"shared": "data_parallel"}}
    with spread(tiny("deepseek_v3"), profile, sizes | {"ep": True}, **ROUTED, **BALANCED) as e:
        assert_routed_alike(tiny("deepseek_v3"), e.generate(prompts(75, 9)))
        assert e.stats["plugin_stats"]["eplb"]["moved_experts"]
