"""8-bit copies of a checkpoint, each with its dequantised twin."""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_config, new_folder

BLOCK = 16
UNQUANTISED = ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj", "eh_proj", "shared_head")


def compressed_tensors(layout="int-quantized", dynamic=True, **weights):
    common = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**common, "strategy": "channel", **weights},
        "input_activations": {**common, "strategy": "token" if dynamic else "tensor", "dynamic": dynamic},
    }
    ignore = ["lm_head", "re:.*mlp.gate$", "re:.*indexer.wk$"]
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}, "ignore": ignore}


FORMATS = {
    "block_fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
    "w8a8": compressed_tensors(),
    "w8a8_static": compressed_tensors(dynamic=False, strategy="tensor"),
    "w8a8_fp8": compressed_tensors("float-quantized", type="float"),
}
FOUR_BITS = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}


def _quantize(name, weight, format):
    """The stored tensors, and the weight that they stand for."""
    rows, columns = {"block_fp8": (BLOCK, BLOCK), "w8a8_static": weight.shape}.get(format, (1, weight.shape[1]))
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = largest / (448 if "fp8" in format else 127)
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn) if "fp8" in format else (weight / spread).round().to(torch.int8)
    stored = {name: values, name + ("_scale_inv" if format == "block_fp8" else "_scale"): scales}
    if format == "w8a8_static":
        stored |= {name + "_scale": scales.flatten(), name.replace(".weight", ".input_scale"): torch.ones(1)}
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
    stored, restored = {}, {}
    for name, weight in load_file(Path(checkpoint) / "model.safetensors").items():
        skipped = UNQUANTISED if format == "block_fp8" else (*UNQUANTISED, "indexer.wk")
        if weight.dim() == 2 and not any(part in name for part in skipped):
            tensors, restored[name] = _quantize(name, weight, format)
            stored |= tensors
    return (
        rewritten(checkpoint, lambda tensors: tensors.update(stored), quantization_config=FORMATS[format]),
        rewritten(checkpoint, lambda tensors: tensors.update(restored)),
    )
