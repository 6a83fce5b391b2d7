"""Each tensor of a checkpoint is used or reported, and loading one leaves nothing behind."""

import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import quantization as vllm_formats
from vllm.model_executor.models import ModelRegistry

import runner_core
from runner_core.bridge.commands.planning import plan
from runner_core.bridge.model import unused_tensors
from support.checkpoints import new_folder, tiny
from support.drafters import PAIRS
from support.engines import arguments_for, engine, refused
from support.families import tiny_checkpoint
from support.oracle import assert_matches, prompts
from support.quantized import quantized, rewritten

EAGER = {"graph": {"mode": "none"}}


@pytest.fixture
def warn(monkeypatch):
    monkeypatch.setattr(unused_tensors, "warn", warning := Mock())
    return warning


def test_a_tensor_that_transformers_ignores_too_is_reported(warn):
    stray = {f"model.layers.1.self_attn.{name}.bias": torch.ones(64) for name in ("o_proj", "q_proj")}
    checkpoint = rewritten(tiny("llama"), lambda tensors: tensors.update(stray))
    with engine(checkpoint, EAGER) as e:
        assert_matches(checkpoint, e.generate(prompts(5)))
    assert warn.call_args.args[0].endswith(f"{checkpoint}, so they are unused: {', '.join(stray)}")


def test_a_heads_stray_tensor_is_reported(warn):
    pair = PAIRS["eagle"]()
    head = rewritten(
        pair.options["model"], lambda tensors: tensors.update({"layers.0.mlp.up_proj.bias": torch.ones(80)})
    )
    with engine(pair.target, pair.profile(**EAGER) | {"plugins": {"eagle": {"model": head}}}):
        assert warn.call_args.args[0].endswith(f"{head}, so they are unused: layers.0.mlp.up_proj.bias")


@pytest.mark.parametrize("name", ["mtp-sfa", "eagle3"])
def test_a_whole_checkpoint_gets_no_report(name, warn):
    pair = PAIRS[name]()
    with engine(quantized(pair.target, "w8a8_static")[0], pair.profile(**EAGER)):
        warn.assert_not_called()


def test_a_tensor_that_only_vllm_would_drop_is_refused():
    checkpoint = tiny_checkpoint("deepseek_v3", num_hidden_layers=2, attention_bias=True)
    refused(r"would drop .*layers\.0\.self_attn\.o_proj\.bias", checkpoint)


def test_a_tensor_without_any_place_is_named():
    checkpoint = rewritten(tiny("llama"), lambda tensors: tensors.update({"value_head.weight": torch.ones(3)}))
    refused("do not fit its config.json at value_head.weight", checkpoint)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_weights_that_are_not_finite_load(dtype):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][7] = torch.nan
        tensors["model.norm.weight"][3] = torch.nan
        tensors["model.layers.0.mlp.up_proj.weight"][5] = torch.inf

    with engine(rewritten(tiny("llama"), spoil), EAGER, dtype=dtype) as e:
        assert e.worker.get_model().model.norm.norm.gain.isnan().nonzero().tolist() == [[3]]


def test_an_8_bit_row_of_the_lowest_value_loads():
    stored, _ = quantized(tiny("llama"), "w8a8")
    lowest = rewritten(stored, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"][2].fill_(-128))
    with engine(lowest, EAGER) as e:
        assert len(e.tokens(prompts(5))[0]) == 12


def test_explain_finds_nothing_missing_in_memory_that_was_never_loaded(monkeypatch):
    """vLLM's transformers backend gives some parameters real memory, which holds whatever was there before."""
    arguments = arguments_for(tiny_checkpoint("phi3", num_hidden_layers=2), EAGER)
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *a, **k: _with_nan(empty_like(*a, **k)))
    assert plan(arguments).refusals == []


def _with_nan(tensor):
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("where", ["file", "folder", "repository", "drafter"])
def test_gguf_is_refused_by_name(where):
    (file := new_folder() / "model.gguf").write_bytes(b"GGUF")
    shutil.copy(f"{tiny('llama')}/config.json", file.parent)
    arguments = {
        "file": {"model": str(file)},
        "folder": {"model": str(file.parent)},
        "repository": {"model": "someone/Model-GGUF:Q4_K_M"},
        "drafter": {"model": tiny("llama"), "speculative_config": {"model": str(file)}},
    }
    with pytest.raises(ValueError, match="does not support GGUF"):
        runner_core.engine_args(**arguments[where])


def test_a_gguf_file_beside_safetensors_is_no_obstacle():
    checkpoint = rewritten(tiny("llama"))
    open(f"{checkpoint}/model.gguf", "w").close()
    assert runner_core.engine_args(model=checkpoint)["model"] == checkpoint


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_loading_leaves_vllms_registries_as_they_were(family, monkeypatch):
    def registries():
        classes = {name: entry for name, entry in ModelRegistry.models.items() if not name.startswith("runner_core.")}
        return classes, dict(op_registry_oot), dict(formats), os.environ.get("VLLM_MLA_DISABLE")

    formats, arguments = vllm_formats._CUSTOMIZED_METHOD_TO_QUANT_CONFIG, arguments_for(tiny(family), EAGER)
    # As on CUDA, where no platform of ours registers the formats.
    monkeypatch.setattr("vllm.platforms.current_platform.pre_register_and_update", lambda *_: None)
    for name in list(formats):
        monkeypatch.delitem(formats, name)
    before = registries()
    assert "MultiHeadLatentAttentionWrapper" not in op_registry_oot
    assert plan(arguments).refusals == []
    assert registries() == before


def test_a_class_that_fails_in_its_first_pass_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("runner_core.bridge.model.config_keys.WITH_OWN_KERNELS", ())
    checkpoint = tiny_checkpoint("beam")  # it hands its rope table to a CUDA kernel of its own
    refused("BeamForCausalLM failed in its first pass", checkpoint)
    assert "BeamForCausalLM failed in its first pass" in plan(arguments_for(checkpoint)).refusals[0]
