"""Checkpoints in the example's 4-bit format, each with its dequantised twin."""

from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.quantized import UNQUANTISED, rewritten


def _quantize(weight, group):
    groups = weight.unflatten(1, (-1, group))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    scales = (highest - lowest) / 15
    zeros = (-lowest / scales).round().clamp(0, 15)
    levels = (groups / scales + zeros).round().clamp(0, 15)
    pairs = levels.flatten(1).to(torch.uint8)
    stored = {
        "": pairs[:, 0::2] + 16 * pairs[:, 1::2],
        "_scale": scales[..., 0].contiguous(),
        "_zero": zeros[..., 0].to(torch.uint8),
    }
    return stored, ((levels - zeros) * scales).flatten(1)


@cache
def grouped_int4(checkpoint, group=8, skip=()):
    stored, restored = {}, {}
    for name, weight in load_file(Path(checkpoint) / "model.safetensors").items():
        if weight.dim() == 2 and not any(part in name for part in (*UNQUANTISED, *skip)):
            tensors, restored[name] = _quantize(weight, group)
            stored |= {name + suffix: tensor for suffix, tensor in tensors.items()}
    settings = {"quant_method": "grouped-int4", "group_size": group, "skip": ["mlp.gate", *skip]}
    return (
        rewritten(checkpoint, lambda tensors: tensors.update(stored), quantization_config=settings),
        rewritten(checkpoint, lambda tensors: tensors.update(restored)),
    )
