"""Plain readings of each format: a layer's stored tensors in, its real weight and its rounding of inputs out."""

from collections.abc import Callable
from functools import partial

import torch
from attrs import frozen

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def unchanged(values):
    return values


@frozen
class Layer:
    """The output is `round_inputs(inputs @ transform) @ weight.T`."""

    weight: torch.Tensor  # [outputs, inputs]
    round_inputs: Callable = unchanged
    transform: torch.Tensor | None = None  # [inputs, inputs]

    @property
    def folded(self):
        return self.weight if self.transform is None else self.weight @ self.transform.T


def round_static(values, scale, offset=0):
    return ((values / scale + offset).round().clamp(-128, 127) - offset) * scale


def round_per_token(values, largest=127, clip_ratio=1.0):
    scale = (values.abs().amax(-1, keepdim=True) * clip_ratio / largest).clamp(min=1e-30)
    return (values / scale).round().clamp(-largest - 1, largest) * scale


def round_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def round_nvfp4(values, global_scale):
    groups = values.unflatten(-1, (-1, 16))
    scale = round_fp8(groups.abs().amax(-1, keepdim=True) / 6 * global_scale, 1.0) / global_scale
    distances = ((groups / scale.clamp(min=1e-30)).abs()[..., None] - E2M1).abs()
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # a tie goes to the even code
    nearest = E2M1[even_first][distances[..., even_first].argmin(-1)]
    return (nearest * groups.sign() * scale).flatten(-2)


def _fields(words, bits):
    """[..., words, fields], unsigned, from the lowest bits up."""
    return words.long()[..., None] >> torch.arange(0, 8 * words.element_size(), bits) & (2**bits - 1)


def _spread(groups, weight):
    """From a value for each group of inputs to one for each input."""
    groups = groups.float().reshape(len(weight), -1)
    return groups.repeat_interleave(weight.shape[1] // groups.shape[1], dim=1)


def modelslim(stored, kind):
    weight = stored["weight"]
    if kind == "W8A8":
        product = stored["deq_scale"]
        if product.dtype == torch.int64:
            product = product.int().view(torch.float32)
        rounding = partial(round_static, scale=stored["input_scale"], offset=stored["input_offset"])
        return Layer(weight * (product / stored["input_scale"])[:, None], rounding)
    if len(weight) < len(stored["weight_scale"]):
        nibbles = _fields(weight, 4).transpose(1, 2).flatten(0, 1)
        weight = torch.where(nibbles > 7, nibbles - 16, nibbles)
    if "weight_scale_second" in stored:
        weight = (weight - _spread(stored["weight_offset_second"], weight)) * _spread(
            stored["weight_scale_second"], weight
        )
    weight = (weight - _spread(stored["weight_offset"], weight)) * _spread(stored["weight_scale"], weight)
    if kind == "W4A4_FLATQUANT_DYNAMIC":
        left = stored["left_trans"].float()
        right = stored.get("right_trans", torch.eye(weight.shape[1] // len(left))).float()
        rounding = partial(round_per_token, largest=7, clip_ratio=stored["clip_ratio"].item())
        return Layer(weight, rounding, torch.kron(left, right))
    return Layer(weight, unchanged if kind == "W8A16" else round_per_token)


def awq(stored):
    values, zeros = (_fields(stored[name], 4)[..., AWQ_ORDER].flatten(1).T for name in ("qweight", "qzeros"))
    return Layer((values - _spread(zeros, values)) * _spread(stored["scales"].T, values))


def gptq(stored):
    """The width comes from the shapes, so no `dynamic` rule is read here."""
    groups = stored["g_idx"].long()
    bits = 32 * len(stored["qweight"]) // len(groups)
    values = _fields(stored["qweight"].T, bits).flatten(1)
    zeros = _fields(stored["qzeros"], bits).flatten(1) + 1  # the format stores each zero point less one
    return Layer((values - zeros[groups].T) * stored["scales"].float()[groups].T)


def compressed_tensors(stored):
    scales = stored["weight_scale"].float()
    if "weight" in stored:
        return Layer(stored["weight"].float() * scales, partial(round_fp8, scale=stored["input_scale"].float()))
    codes = _fields(stored["weight_packed"], 4).flatten(1)
    if "weight_global_scale" in stored:
        weight = torch.cat([E2M1, -E2M1])[codes] * _spread(scales / stored["weight_global_scale"], codes)
        return Layer(weight, partial(round_nvfp4, global_scale=stored["input_global_scale"]))
    return Layer((codes - 8) * _spread(scales, codes))
