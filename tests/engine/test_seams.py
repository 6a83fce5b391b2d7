"""Features, layer conversion, layers with a state, platforms, and the origins of weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Lfm2Config
from vllm import EngineArgs
from vllm.utils.import_utils import resolve_obj_by_qualname

import runner_core
from runner_core.bridge.model.operands import VllmLoader
from runner_core.bridge.platforms import activation
from support.checkpoints import BASE, randomize, save, tiny
from support.engines import engine, greedy, refused
from support.installing import installed_plugins
from support.oracle import assert_matches, prompts
from support.quantized import quantized, rewritten


def test_a_flag_turns_on_the_installed_plugin_that_supports_it():
    flags = {"enable_prompt_embeds": True}
    with installed_plugins("seam_plugins", adapters="Adapters"):
        with engine(tiny("llama"), **flags) as e:
            assert e.runner.selection.plugins["adapters"].engine.features == ("prompt_embeds",)
            assert "multimodal" not in e.stats["plugins"]  # ours supports it too
        with engine(tiny("llama")) as e:
            assert "adapters" not in e.stats["plugins"]
        refused(r"support weight offloading \(--cpu-offload-gb\)(?!;)", tiny("llama"), cpu_offload_gb=1, **flags)


def test_the_profile_chooses_between_two_that_support_it():
    with installed_plugins("seam_plugins", one="Adapters", other="OtherAdapters"):
        refused("'one' and 'other' each support prompt_embeds; name one", tiny("llama"), enable_prompt_embeds=True)
        with engine(tiny("llama"), {"strategies": {"features": "other"}}, enable_prompt_embeds=True) as e:
            assert e.stats["plugins"][-3:] == ["other", "experts", "dense_layers"]
            assert "one" not in e.stats["plugins"]


def test_a_plugin_converts_a_layer_before_the_built_in_ones():
    doubled = rewritten(tiny("llama"), lambda tensors: tensors["model.norm.weight"].mul_(2))
    with (
        installed_plugins("seam_plugins", mine="DoubledNorm"),
        engine(tiny("llama"), {"strategies": {"features": ["mine"]}}) as e,
    ):
        assert_matches(doubled, e.generate(prompts(3, 20)))


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        (
            "ConvertsToText",
            "features",
            "'mine' failed in convert_layer: it must return a torch module or None, not str",
        ),
        ("TakesTwice", "features", "two plugins want model.layers.0.self_attn.o_proj.weight"),
        ("ClaimsTooMuch", "attention", r"'mine' failed in claim_layers: .* below 2, not \[7\]"),
    ],
)
def test_a_wrong_answer_is_refused(kind, key, message):
    with installed_plugins("seam_plugins", mine=kind):
        refused(message, tiny("llama"), {"strategies": {key: ["mine"]}})


def test_a_plugin_brings_recurrent_layers():
    # A published config.json has these keys too, which vLLM reads and transformers does not.
    published = {"conv_dim": 64, "block_dim": 64, "num_hidden_layers": 3, "block_auto_adjust_ff_dim": False}
    config = Lfm2Config(**{**BASE, **published}, layer_types=["conv", "full_attention", "conv"])
    model = save(randomize(AutoModelForCausalLM.from_config(config, dtype=torch.float32)))
    flags = {"enable_prefix_caching": False, "num_gpu_blocks_override": 16, "max_model_len": 112}
    with installed_plugins("seam_plugins", conv="ShortConvolution"), engine(model, poison=False, **flags) as e:
        assert_matches(model, e.generate(prompts(1, 70, 30, 25), greedy(30)))
        assert list(e.runner.target.model.layers_by_plugin) == ["conv", "gqa"]
        assert min(e.stats["graph_replays"], e.stats["preemptions"]) > 0


def test_a_backends_platform_is_made_from_its_description(monkeypatch):
    def platform_of(name):
        monkeypatch.setenv("RUNNER_PLATFORM", name)
        return resolve_obj_by_qualname(activation.platform_plugin())

    with installed_plugins("seam_plugins", blocks="BlocksOf32", xyz="OnAMissingDevice"):
        config = EngineArgs(tiny("llama"), skip_tokenizer_init=True).create_engine_config()
        (platform := platform_of("blocks")).apply_config_platform_defaults(config)
        assert (platform.runner_backend, platform.device_type, config.cache_config.block_size) == ("blocks", "cpu", 32)
        runner_core.check("blocks")
        with pytest.raises(ImportError, match="the xyz platform needs the xyz driver"):
            platform_of("xyz")
        with pytest.raises(ValueError, match="'gqa' has the role attention, and cannot serve as backend"):
            platform_of("gqa")
        with pytest.raises(ValueError, match="RUNNER_PLATFORM='tpu' is not known"):
            platform_of("tpu")


@pytest.mark.parametrize("format", [None, "block_fp8", "w8a8_static"])
def test_every_weight_can_be_rebuilt_from_its_origin(format, monkeypatch):
    loaded, start_model = {}, VllmLoader.start_model

    def keep_parameters(loader, model, max_len):
        for name, layer in model.named_modules():
            tensors = {
                key: getattr(layer, key, None) for key in ("weight", *dict(layer.named_parameters(recurse=False)))
            }
            loaded[name] = {key: value.data.clone() for key, value in tensors.items() if torch.is_tensor(value)}
        start_model(loader, model, max_len)

    monkeypatch.setattr(VllmLoader, "start_model", keep_parameters)
    with engine(quantized(tiny("deepseek_v32"), format)[0] if format else tiny("deepseek_v32")) as e:
        origins = dict(e.worker._models.origins)
        assert len(origins) > 20
        for weight, origin in origins.items():
            rebuilt = origin.rebuild({name: loaded[origin.layer][name] for name in origin.parameters})
            packed = e.runner.selection.backend.pack(rebuilt)
            assert torch.equal(packed.values.view(torch.uint8), weight.values.view(torch.uint8))
            assert packed.scales is weight.scales is None or torch.equal(packed.scales, weight.scales)
