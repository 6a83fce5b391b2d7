"""Checkpoints whose weights are rounded as `quantize` would round them, and stored in float32."""

from functools import cache

import torch

from runner_plugins.formats.online import Int4
from runner_strategies import Weight
from support.quantized import rewritten

KEPT = "mlp.gate.", "router", "kv_b_proj", "indexer.wk", "weights_proj", "_expert_gate", "conv1d"
TABLES = "embed_tokens", "lm_head"


def to_8_bits(weight, dtype=torch.int8):
    scales = weight.abs().amax(-1, keepdim=True) / (448 if dtype.is_floating_point else 127)
    return ((weight / scales).to(dtype).float() if dtype.is_floating_point else (weight / scales).round()) * scales


def to_4_bits(weight, group=32):
    """By the plugin's own choice of scales, which a test of its own judges."""
    scheme = Int4.scheme({"group_size": group}, "proj")
    found = scheme.converters["weight"](weight, weight.shape)
    return Weight(
        found["weight"][None], found["weight_scale"][None], (1, group), bits=4, encoding="offset"
    ).dequantized()


ROUNDINGS = {"int8": to_8_bits, "int4": to_4_bits, "fp8": lambda weight: to_8_bits(weight, torch.float8_e4m3fn)}


@cache
def rounded_beforehand(checkpoint, format, tables=True):
    def change(tensors):
        for name, weight in tensors.items():
            if any(table in name for table in TABLES):
                tensors[name] = to_8_bits(weight) if tables else weight
            elif weight.dim() > 1 and not any(part in name for part in KEPT):
                tensors[name] = ROUNDINGS[format](weight)

    return rewritten(checkpoint, change)
