"""A truncated or inconsistent checkpoint is refused with the name of the tensor or the setting."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_config, new_folder, tiny
from support.engines import engine, refused
from support.quantized import compressed_tensors, quantized, rewritten
from support.written import fixture

DESCRIPTION = "quant_model_description.json"
EAGER = {"graph": {"mode": "none"}}


def checkpoint(name):
    if name in ("block_fp8", "w8a8"):
        return quantized(tiny("deepseek_v3"), name)[0]
    return tiny("deepseek_v3") if name == "plain" else fixture(name)


def copy_of(name):
    return Path(shutil.copytree(checkpoint(name), new_folder(), dirs_exist_ok=True))


def with_tensor(name, tensor, change):
    """`change` gives the tensor's new value, or None to leave it out."""
    [path] = (folder := copy_of(name)).glob("*.safetensors")
    tensors = load_file(path)
    if (changed := change(tensors.pop(tensor))) is not None:
        tensors[tensor] = changed.contiguous()
    save_file(tensors, path, metadata={"format": "pt"})
    return str(folder)


def with_description(name, change):
    path = copy_of(name) / DESCRIPTION
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return str(path.parent)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("block_fp8", "1.mlp.experts.7.up_proj.weight_scale_inv", r"weight_scale_inv \(of expert 7's up projection\)"),
        ("w8a8", "1.mlp.experts.3.down_proj.weight", r"weight \(of expert 3's down projection\)"),
        ("w8a8", "1.self_attn.kv_b_proj.weight_scale", "kv_b_proj.weight_scale"),
        ("block_fp8", "1.mlp.gate.e_score_correction_bias", "e_score_correction_bias"),
        ("modelslim_qwen3_mixed", "0.self_attn.k_proj.input_offset", r"qkv_proj.input_offset \(its part k\)"),
        ("awq_qwen3_moe", "0.mlp.experts.1.gate_proj.qzeros", r"qzeros \(of expert 1's gate projection\)"),
        ("gptq_llama", "1.mlp.down_proj.scales", "down_proj.scales"),
        ("modelslim_qwen3_flatquant", "0.mlp.down_proj.left_trans", "down_proj.left_trans"),
        ("modelslim_qwen3_smooth", "1.input_layernorm.bias", "1.input_layernorm.bias"),
        ("modelslim_qwen3_smooth", "1.self_attn.v_proj.kv_cache_scale", "1.self_attn.v_proj.kv_cache_scale"),
    ],
)
def test_a_missing_tensor(name, tensor, message):
    refused(f"lacks .*{message}", with_tensor(name, f"model.layers.{tensor}", lambda _: None))


CHANGES = {
    "longer": lambda tensor: torch.cat([tensor, tensor]),
    "shorter": lambda tensor: tensor[:-1],
    "narrower": lambda tensor: tensor[:, :-1],
    "reversed": lambda tensor: tensor.flip(0),
    "float": torch.Tensor.float,
    "int8": lambda tensor: tensor.to(torch.int8),
    "plus_9": lambda tensor: tensor + 9,
}


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("plain", "1.mlp.experts.2.down_proj.weight", "narrower", r"shape \[64, 31\]"),
        ("plain", "0.self_attn.q_b_proj.weight", "longer", r"shape \[160, 32\]"),
        ("plain", "0.mlp.up_proj.weight", "int8", "not described as quantised"),
        ("w8a8", "1.mlp.experts.2.gate_proj.weight", "shorter", "shape"),
        ("w8a8", "0.self_attn.o_proj.weight", "float", "type torch.float32"),
        ("block_fp8", "0.mlp.gate_proj.weight_scale_inv", "longer", "shape"),
        ("awq_llama", "0.self_attn.v_proj.qweight", "narrower", "shape"),
        ("gptq_llama", "0.mlp.down_proj.qzeros", "plus_9", "zero points differ"),
        ("gptq_llama", "0.mlp.down_proj.g_idx", "reversed", "desc_act"),
        ("modelslim_qwen3_mixed", "0.mlp.up_proj.weight", "shorter", "shape"),
        ("modelslim_qwen3_mixed", "0.mlp.up_proj.weight_offset", "plus_9", "must be zero"),
        ("modelslim_qwen3_moe_unpacked", "0.mlp.experts.1.up_proj.weight", "plus_9", "outside -8 to 7"),
        ("modelslim_qwen3_flatquant", "0.mlp.up_proj.left_trans", "plus_9", "differs from that of another layer"),
    ],
)
def test_a_tensor_that_does_not_fit(name, tensor, change, cause):
    refused(f"{tensor}: .*{cause}", with_tensor(name, f"model.layers.{tensor}", CHANGES[change]))


@pytest.mark.parametrize("name", ["plain", "modelslim_qwen3_mixed"])
@pytest.mark.parametrize(("kept", "message"), [(-1000, r"is cut off in the tensor \w+\.\w+"), (50, "list of tensors")])
def test_a_truncated_file(name, kept, message):
    [path] = (folder := copy_of(name)).glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    refused(f"{path.name} .*{message}", str(folder))


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"mlp.down_proj": "W8A8S"}, "0.mlp.down_proj.weight has the ModelSlim type W8A8S"),
        ({"mlp.down_proj": "FLOAT"}, r"0.mlp.down_proj.\w+"),
        ({"self_attn.k_proj": "W8A8_DYNAMIC"}, "k_proj and .*v_proj are loaded as one layer"),
    ],
)
def test_a_description_that_does_not_fit(kinds, message):
    change = {f"model.layers.0.{layer}.weight": kind for layer, kind in kinds.items()}
    refused(message, with_description("modelslim_qwen3_mixed", change))


def test_a_description_as_editors_save_it():
    path = copy_of("modelslim_qwen3_mixed") / DESCRIPTION
    text = path.read_text()
    path.write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    with engine(str(path.parent), EAGER) as e:
        assert "ascend" in e.stats["plugins"]
    path.write_text(text[:-9])
    refused(f"{DESCRIPTION} is not valid JSON", str(path.parent))


def test_two_formats_at_once():
    refused("cannot be loaded with --quantization fp8", fixture("modelslim_qwen3_mixed"), quantization="fp8")
    edit_config(folder := copy_of("modelslim_qwen3_mixed"), quantization_config=compressed_tensors())
    refused("config.json has a quantization_config too", str(folder))


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemv"}, "layout gemv"),
        (GPTQ | {"sym": False}, "asymmetric 4-bit"),
        (GPTQ | {"bits": 3}, "symmetric 3-bit"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (compressed_tensors("pack-quantized", num_bits=3), "int3 weights"),
        (compressed_tensors() | {"kv_cache_scheme": {"type": "int", "num_bits": 4}}, "kv_cache_scheme must be"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "expert_dtype": "fp4"}, "experts as fp4"),
    ],
)
def test_settings_that_no_plugin_reads(settings, message):
    refused(message, rewritten(tiny("llama"), quantization_config=settings))


def test_a_cache_scheme_without_its_scales():
    damaged = with_tensor("compressed_llama_fp8_cache", "model.layers.1.self_attn.k_scale", lambda _: None)
    refused("lacks k_scale for layer 1", damaged)
