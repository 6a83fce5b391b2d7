"""Checkpoints whose weights are rounded as `quantize` would round them, and stored in float32."""

from functools import cache

import torch

from runner_plugins.formats.online import Int4, Int8
from support.quantized import rewritten

KEPT = "mlp.gate.", "router", "kv_b_proj", "indexer.wk", "weights_proj", "_expert_gate", "conv1d"
TABLES = "embed_tokens", "lm_head"


def to_8_bits(weight, dtype=torch.int8):
    scales = weight.abs().amax(-1, keepdim=True) / (448 if dtype.is_floating_point else 127)
    return ((weight / scales).to(dtype).float() if dtype.is_floating_point else (weight / scales).round()) * scales


def by_scheme(weight, plugin, **settings):
    """By the plugin's own choice of scales, which a test of its own judges."""
    scheme = plugin.scheme(settings, "proj")
    found = scheme.converters["weight"](weight, weight.shape)
    return scheme.read({name: tensor[None] for name, tensor in found.items()}).dequantized()


def to_4_bits(weight, group=32, even_steps=True):
    return by_scheme(weight, Int4, group_size=group, even_steps=even_steps)


ROUNDINGS = {
    "int8": to_8_bits,
    "int4": to_4_bits,
    "fp8": lambda weight: to_8_bits(weight, torch.float8_e4m3fn),
    "cpu_int8": lambda weight: by_scheme(weight, Int8, group_size=32),
    "cpu_int4": lambda weight: to_4_bits(weight, 64, even_steps=False),
}


@cache
def rounded_beforehand(checkpoint, format, tables=True):
    def change(tensors):
        for name, weight in tensors.items():
            if any(table in name for table in TABLES):
                tensors[name] = ROUNDINGS[format if "int8" in format else "int8"](weight) if tables else weight
            elif weight.dim() > 1 and not any(part in name for part in KEPT):
                tensors[name] = ROUNDINGS[format](weight)

    return rewritten(checkpoint, change)
