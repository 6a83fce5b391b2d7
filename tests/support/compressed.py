"""Checkpoints that the compressed-tensors library packs, each with the twin that the same library restores."""

from functools import cache
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from torch import nn

from support.quantized import HYBRIDS_KEEP, rewritten

PLAIN = "embed_tokens", "lm_head", "mlp.gate", "shared_head.head", *HYBRIDS_KEEP


def _arguments(**settings):
    return QuantizationArgs(**{"num_bits": 8, "type": "int", **settings})


def _groups(size, **settings):
    return _arguments(strategy="group", group_size=size, **settings)


BY_TOKEN = _arguments(strategy="token", dynamic=True)
# A preset of the library's, what differs from it, and the layout if the library would choose another.
SCHEMES = {
    "w4a16": ("W4A16", {"weights": _groups(32, num_bits=4)}),
    "w4a16_zero_points": ("W4A16", {"weights": _groups(16, num_bits=4, symmetric=False)}),
    "w4a16_channel": ("W4A16", {"weights": _arguments(num_bits=4, strategy="channel", symmetric=False)}),
    "w8a16": ("W8A16", {"weights": _arguments(strategy="channel")}),
    "w8a16_zero_points": ("W8A16", {"weights": _groups(32, symmetric=False)}),
    "w4a8": ("W4A8", {"weights": _groups(32, num_bits=4)}),
    "w4a8_unpacked": ("W4A8", {"weights": _arguments(num_bits=4, strategy="channel"), "format": "int-quantized"}),
    "w8a8_static": ("W8A8", {"input_activations": _arguments(strategy="tensor", symmetric=False)}),
    "fp8_static": ("FP8", {}),
    "mxfp4": ("MXFP4", {}),
    "mxfp8": ("MXFP8", {}),
    "nvfp4": ("NVFP4", {}),
}
INPUT_RANGE = torch.tensor([-6.0]), torch.tensor([7.0])


def scheme_of(name):
    preset, changes = SCHEMES[name]
    return preset_name_to_scheme(preset, ["Linear"]).model_copy(update=changes)


def _observe(layer):
    """Sets a layer's scales from its least and largest weights, and returns the weight that they give."""
    weights, inputs, weight = (
        layer.quantization_scheme.weights,
        layer.quantization_scheme.input_activations,
        layer.weight,
    )
    blocks = weight.view(1, -1) if weights.strategy == "tensor" else weight.view(*layer.weight_scale.shape, -1)
    unit = generate_gparam(weight.min(), weight.max()) if hasattr(layer, "weight_global_scale") else None
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), weights, unit)
    found = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": unit}
    if hasattr(layer, "input_global_scale"):
        found["input_global_scale"] = generate_gparam(*INPUT_RANGE)
    elif hasattr(layer, "input_scale"):
        found["input_scale"], found["input_zero_point"] = calculate_qparams(*INPUT_RANGE, inputs)
    for name, value in found.items():
        if hasattr(layer, name):
            getattr(layer, name).copy_(value)
    return fake_quantize(weight, scale, zero, weights, global_scale=unit)


def _as_modules(matrices):
    """Linear layers under the checkpoint's own names, since transformers stacks a model's experts."""
    root = nn.Module()
    for name, weight in matrices.items():
        *path, last, _ = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, layer := nn.Linear(*reversed(weight.shape), bias=False))
        layer.weight.copy_(weight)
    return root


@cache
@torch.no_grad()
def compressed(checkpoint, name, plain=PLAIN):
    """The packed checkpoint and its dequantised twin. Matrices whose names end in one of `plain` stay as they are."""
    tensors, scheme = load_file(Path(checkpoint) / "model.safetensors"), scheme_of(name)
    skipped = tuple(f"{ending}.weight" for ending in plain)
    matrices = {key: value for key, value in tensors.items() if value.dim() == 2 and not key.endswith(skipped)}
    model = _as_modules(matrices)
    ignore = [f"re:.*{ending}$" for ending in plain]
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}), show_progress=False)
    restored = {key: _observe(model.get_submodule(key.removesuffix(".weight"))) for key in matrices}
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=scheme.format)
    compressor.compress_model(model)
    compressor.quantization_config.ignore = ignore

    def store(found):
        for key in matrices:
            del found[key]
        found.update({key: value.contiguous() for key, value in model.state_dict().items()})

    compressor.update_config(stored := rewritten(checkpoint, store))
    return stored, rewritten(checkpoint, lambda found: found.update(restored))
