"""Quantised copies of a checkpoint, each with its dequantised twin."""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import edit_config, new_folder, tiny

BLOCK = 16
WHOLE_GROUPS = {"intermediate_size": 96, "kv_lora_rank": 32, "v_head_dim": 16}  # makes a tiny DeepSeek fit groups of 32
# As in published checkpoints.
HYBRIDS_KEEP = "shared_expert_gate", "in_proj_a", "in_proj_b", "mtp.fc"
UNQUANTISED = ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj", "eh_proj", "shared_head", *HYBRIDS_KEEP)


def compressed_tensors(layout="int-quantized", dynamic=True, **weights):
    common = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**common, "strategy": "channel", **weights},
        "input_activations": {**common, "strategy": "token" if dynamic else "tensor", "dynamic": dynamic},
    }
    ignore = ["lm_head", "re:.*mlp.gate$", "re:.*indexer.wk$"]
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}, "ignore": ignore}


ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
FORMATS = {
    "block_fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
    "fp8_by_tensor": {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ROUTERS},
    "fp8_static": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ROUTERS},
    "w8a8": compressed_tensors(),
    "w8a8_static": compressed_tensors(dynamic=False, strategy="tensor"),
    "w8a8_fp8": compressed_tensors("float-quantized", type="float"),
}
BY_TENSOR = "w8a8_static", "fp8_by_tensor", "fp8_static"
UNKNOWN_FORMAT = {"quant_method": "quark"}


def _quantize(name, weight, format):
    """The stored tensors, and the weight that they stand for."""
    rows, columns = (
        weight.shape if format in BY_TENSOR else (BLOCK, BLOCK) if "block" in format else (1, weight.shape[1])
    )
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = largest / (448 if "fp8" in format else 127)
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn) if "fp8" in format else (weight / spread).round().to(torch.int8)
    stored = {name: values, name + ("_scale_inv" if format == "block_fp8" else "_scale"): scales}
    if format in BY_TENSOR:
        stored[name + "_scale"] = scales.flatten() if format == "w8a8_static" else scales.squeeze()
    if "static" in format:
        stored[name.replace(".weight", ".input_scale")] = torch.full((1,), 0.05)
    return stored, values.float() * spread


def rewritten(checkpoint, change=lambda tensors: None, **config):
    """A copy whose tensors `change` has edited in place."""
    folder = shutil.copytree(checkpoint, new_folder(), dirs_exist_ok=True)
    tensors = load_file(Path(checkpoint) / "model.safetensors")
    change(tensors)
    save_file(tensors, Path(folder) / "model.safetensors", metadata={"format": "pt"})
    edit_config(folder, **config)
    return str(folder)


def without_keys(checkpoint, *keys):
    path = Path(folder := rewritten(checkpoint)) / "config.json"
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in keys}))
    return folder


@cache
def quantized(checkpoint, format):
    stored, restored, kept = {}, {}, []
    for name, weight in load_file(Path(checkpoint) / "model.safetensors").items():
        skipped = UNQUANTISED if format == "block_fp8" else (*UNQUANTISED, "indexer.wk")
        if weight.dim() == 2 and not any(part in name for part in skipped):
            tensors, restored[name] = _quantize(name, weight, format)
            stored |= tensors
        elif weight.dim() == 2:
            kept.append(name.removesuffix(".weight"))
    settings = FORMATS[format]
    if format == "block_fp8" and "deepseek" not in (Path(checkpoint) / "config.json").read_text():
        settings = {**settings, "modules_to_not_convert": kept}  # as Qwen's checkpoints have, and DeepSeek's do not
    return (
        rewritten(checkpoint, lambda tensors: tensors.update(stored), quantization_config=settings),
        rewritten(checkpoint, lambda tensors: tensors.update(restored)),
    )


@cache
def gpt_oss_mxfp4():
    """Experts of random FP4 codes in gpt-oss's layout, and the twin that transformers restores from them."""
    source, generator, stored, restored = tiny("gpt_oss"), torch.Generator().manual_seed(0), {}, {}
    for name, weight in load_file(Path(source) / "model.safetensors").items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            # Some gates are large enough to be clamped.
            scales = torch.randint(120, 126 if "gate" in name else 122, blocks.shape[:3], generator=generator).byte()
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            restored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()

    def store(tensors):
        for name in restored:
            del tensors[name]
        tensors.update(stored)

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return rewritten(source, store, quantization_config=settings), rewritten(source, lambda t: t.update(restored))


@cache
def as_modelslim(checkpoint):
    """W8A8_DYNAMIC in ModelSlim's layout, for models of which no fixture from its own writer exists."""
    stored, restored = quantized(checkpoint, "w8a8")
    description = {"version": "1.0.0"}

    def add_offsets(tensors):
        for name in list(tensors):
            layer = name.rpartition(".")[0]
            description[name] = "W8A8_DYNAMIC" if f"{layer}.weight_scale" in tensors else "FLOAT"
            if name.endswith("weight_scale"):
                tensors[f"{layer}.weight_offset"] = torch.zeros_like(tensors[name])

    folder = without_keys(rewritten(stored, add_offsets), "quantization_config")
    (Path(folder) / "quant_model_description.json").write_text(json.dumps(description))
    return folder, restored
