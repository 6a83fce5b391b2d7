"""New weights and sleep. The oracle is a fresh engine, bit for bit."""

from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from runner_core.bridge.compat import IS_0_35
from runner_graph.pages import release_freed_memory
from support import drafters
from support.adapters import adapter
from support.checkpoints import tiny
from support.compressed import compressed
from support.engines import engine, greedy, refused
from support.hybrids import tiny_hybrid
from support.marks import slow, slow_but
from support.oracle import assert_matches, prompts
from support.quantized import WHOLE_GROUPS, as_modelslim, quantized
from support.updates import SLEEP, perturbed, reload

GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}
TRANSFER = {"weight_transfer_config": {"backend": "inproc"}}
OLD, NEW = (lambda seed=seed: tiny("llama", seed) for seed in (0, 1))


def bits(e):
    outputs = e.generate(prompts(70, 9), greedy(6))
    return [[{token: each.logprob for token, each in row.items()} for row in o.outputs[0].logprobs] for o in outputs]


def tensors_of(checkpoint):
    return list(load_file(Path(checkpoint, "model.safetensors")).items())


def captured(e):
    return [graph for path in e.runner.paths for graph in path.graphs.values()]


def deepseek():
    return tiny("deepseek_v3", **WHOLE_GROUPS)


# Each has a source of weights, what makes a served checkpoint of one, and a profile.
CASES = {
    "tied": (lambda: tiny("llama_mqa"), str, {}),
    "sfa": (lambda: tiny("deepseek_v32"), str, {}),
    "gdn": (lambda: tiny_hybrid("qwen3_5_moe"), str, {}),
    "sinks and biases": (lambda: tiny("gpt_oss"), str, {}),
    "gemma3": (lambda: tiny("gemma3"), str, {}),
    "gpt2": (lambda: tiny("gpt2"), str, {}),
    "unpacked": (deepseek, str, {"backend": "reference"}),
    "int4 while loading": (deepseek, str, {"weights": {"quantize": "int4"}}),
    "block FP8": (deepseek, lambda model: quantized(model, "block_fp8")[0], {}),
    "ModelSlim": (deepseek, lambda model: as_modelslim(model)[0], {}),
    "W4A16": (deepseek, lambda model: compressed(model, "w4a16_zero_points")[0], {}),
}


@pytest.mark.parametrize("name", slow_but(CASES, "tied", "sfa", "gdn", "int4 while loading"))
def test_after_sleep_and_a_reload_it_equals_a_fresh_engine(name):
    make, serve, profile = CASES[name]
    old, new = serve(make()), serve(perturbed(make()))
    with engine(old, GRAPHS | profile, **SLEEP) as e:
        before, graphs = bits(e), captured(e)
        e.llm.sleep(2)
        e.llm.wake_up(["weights"])
        reload(e, weights_path=new)
        e.llm.wake_up(["kv_cache"])
        after = bits(e)
        assert captured(e) == graphs
    with engine(new, GRAPHS | profile) as fresh:
        assert bits(fresh) == after != before


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda: drafters.mtp("deepseek_v3"), {"draft_lm_head_quantization": "fp8"}),
        slow(drafters.eagle, {}),
        slow(drafters.dflash, {}),
    ],
)
def test_the_drafter_is_refreshed_too(make, setting):
    pair = make()
    new, profile, results = perturbed(pair.target), pair.profile(**GRAPHS), []
    for model in (pair.target, new):
        with engine(model, profile, speculative_config=dict(setting)) as e:
            if model == pair.target:
                reload(e, weights_iterator=tensors_of(new))
            made = drafters.record_drafts(e)
            results.append((bits(e), made))
    assert results[0] == results[1]


def test_a_trainer_may_leave_out_the_prediction_layer():
    pair = drafters.mtp("deepseek_v3")
    with engine(pair.target, pair.profile(**GRAPHS)) as e:
        reload(e, weights_iterator=tensors_of(new := perturbed(pair.oracle)))
        assert_matches(new, e.generate(prompts(9)))


def test_dummy_weights_are_replaced_and_adapters_stay():
    with engine(OLD(), GRAPHS, load_format="dummy", enable_lora=True) as e:
        request = adapter(NEW()).request()
        e.generate(prompts(40), lora_request=request)
        reload(e, weights_iterator=iter(tensors_of(NEW())))
        assert_matches(adapter(NEW()).oracle, e.generate(prompts(40), lora_request=request))


@pytest.mark.skipif(IS_0_35, reason="the inproc engine is newer")
class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def running():
        with engine(OLD(), GRAPHS, **SLEEP, **TRANSFER) as e:
            e.llm.init_weight_transfer_engine({"init_info": {}})
            yield e

    @pytest.fixture
    def e(self, running):
        reload(running, weights_path=OLD())
        return running

    @pytest.mark.parametrize(
        ("source", "message"),
        [
            (lambda: {"weights_iterator": tensors_of(NEW())[:-1]}, "lacks tensors for model.norm"),
            (lambda: {"weights_path": tiny("llama", hidden_size=32)}, "do not fit its config.json"),
            (lambda: {"weights_path": str(Path(NEW(), "config.json"))}, "were not replaced"),
            (lambda: {"weights_iterator": tensors_of(NEW()), "is_checkpoint_format": False}, "checkpoint's format"),
        ],
    )
    def test_a_failed_reload_changes_nothing(self, e, source, message):
        before = bits(e)
        with pytest.raises(ValueError, match=message):
            reload(e, **source())
        assert e.llm.reset_prefix_cache()
        assert bits(e) == before

    def test_the_pieces_of_a_transfer_take_effect_together(self, e):
        e.llm.start_weight_update()
        for name, tensor in tensors_of(NEW()):  # so fused parts arrive apart
            e.llm.update_weights({"update_info": {"weights": [(name, buffer := tensor.clone())]}})
            buffer.zero_()
        assert_matches(OLD(), e.generate(prompts(40)))
        e.llm.finish_weight_update()
        assert_matches(NEW(), e.generate(prompts(40)))

    def test_a_transfer_that_breaks_off_changes_nothing(self, e):
        def dying():
            yield from tensors_of(NEW())[:5]
            raise ConnectionError("the trainer has gone")

        e.llm.start_weight_update()
        with pytest.raises(ConnectionError):
            e.llm.update_weights({"update_info": {"weights": dying()}})
        with pytest.raises(ValueError, match="no weight update is under way"):
            e.llm.finish_weight_update()
        assert_matches(OLD(), e.generate(prompts(40)))

    def test_level_1_keeps_the_weights_unless_new_ones_have_come(self, e):
        before = bits(e)
        e.llm.sleep(1)
        e.llm.wake_up()
        assert bits(e) == before
        e.llm.sleep(1)
        reload(e, weights_path=NEW())
        e.llm.wake_up()
        assert_matches(NEW(), e.generate(prompts(40)))

    def test_after_level_2_requests_fail_until_weights_have_come(self, e):
        e.llm.sleep(2)
        e.llm.wake_up()
        assert e.on_ranks("has_incomplete_weight_update") == [True]
        assert "has discarded the weights" in e.generate(prompts(70))[0].outputs[0].stop_reason
        reload(e)
        assert_matches(OLD(), e.generate(prompts(70)))


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_gives_the_pages_back(level):
    model, cache_bytes = tiny("llama", intermediate_size=32768), 64 << 20
    with engine(model, enforce_eager=True, kv_cache_memory_bytes=cache_bytes, **SLEEP) as e:
        awake = psutil.Process().memory_info().rss
        e.llm.sleep(level)
        assert awake - psutil.Process().memory_info().rss > 0.9 * (cache_bytes + e.stats["memory"]["weights"])


@pytest.mark.parametrize("family", ["llama", slow("deepseek_v3")])
def test_no_second_copy_stays_after_a_reload(family):
    with engine(tiny(family, intermediate_size=65536), enforce_eager=True) as e:
        before = psutil.Process().memory_info().rss
        for _ in range(2):
            reload(e)
        release_freed_memory()
        assert psutil.Process().memory_info().rss - before < e.stats["memory"]["weights"] / 2


def test_a_transfer_that_writes_into_vllms_layers_is_refused():
    refused("'sparse_nccl' cannot reach packed weights", OLD(), weight_transfer_config={"backend": "sparse_nccl"})
