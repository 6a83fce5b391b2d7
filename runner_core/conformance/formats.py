"""Seeded weights and cache formats of every kind that the format plugins make."""

from collections.abc import Callable
from functools import partial

import torch
from attrs import evolve

from runner_strategies import CacheEncoding, CacheFormat, CacheSite, InputQuantization, InputTransform, Weight

FP8, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
Shape = tuple[int, int, int]  # matrices, outputs, inputs


def _scales(shape: Shape, block: tuple[int, int], spread: float, random: torch.Generator) -> torch.Tensor:
    """Scales that make products near 1 in size, for values that are near `spread` in size."""
    matrices, outputs, inputs = shape
    noise = torch.rand(matrices, -(-outputs // block[0]), -(-inputs // block[1]), generator=random)
    return (noise + 0.5) / float(spread * inputs**0.5)


def _eight_bit(
    shape: Shape, random: torch.Generator, dtype: torch.dtype = torch.int8, rows: int = 1, group: int | None = None
) -> Weight:
    block = rows, group or shape[2]
    values = (torch.randn(shape, generator=random) * 40).clamp(-128, 127).to(dtype)
    return Weight(values, _scales(shape, block, 40, random), block)


def _four_bit(
    shape: Shape, random: torch.Generator, group: int | None = None, scale_dtype: torch.dtype = torch.float32
) -> Weight:
    block = 1, group or shape[2]
    values = torch.randint(256, (*shape[:2], shape[2] // 2), generator=random, dtype=torch.uint8)
    return Weight(values, _scales(shape, block, 5, random).to(scale_dtype), block, bits=4, encoding="offset")


def _int8_with_zero_points(shape: Shape, random: torch.Generator, group: int | None = None) -> Weight:
    weight = _eight_bit(shape, random, group=group)
    assert weight.scales is not None
    return evolve(weight, zero_points=torch.randint(-20, 20, weight.scales.shape, generator=random, dtype=torch.int8))


def _awq(shape: Shape, random: torch.Generator) -> Weight:
    weight = _four_bit(shape, random, 32, torch.float16)
    assert weight.scales is not None
    zero_points = torch.randint(5, 11, weight.scales.shape, generator=random, dtype=torch.uint8)
    return evolve(weight, encoding="unsigned", zero_points=zero_points)


def _uneven_levels(shape: Shape, random: torch.Generator) -> Weight:
    weight = _four_bit(shape, random, 64)
    assert weight.scales is not None
    levels = -128, -90, -70, -50, -31, -20, -9, -4, 0, 5, 11, 23, 47, 60, 99, 127
    return evolve(weight, scales=(weight.scales / 13).bfloat16(), encoding="levels", levels=levels)


def _mxfp4(shape: Shape, random: torch.Generator) -> Weight:
    return evolve(_four_bit(shape, random, 32, E8M0), encoding="e2m1")


def _nvfp4(shape: Shape, random: torch.Generator) -> Weight:
    weight = evolve(_four_bit(shape, random, 16), encoding="e2m1")
    assert weight.scales is not None
    # The two parts of a fused layer may have different global scales.
    units = torch.tensor([1e-4, 2e-4]).repeat_interleave(-(-shape[1] // 2))[: shape[1]].repeat(shape[0], 1)
    return evolve(weight, scales=(weight.scales / units[..., None]).clamp(max=448).to(FP8), output_scales=units)


def _flatquant(shape: Shape, random: torch.Generator) -> Weight:
    left, right = (torch.randn(size, size, generator=random) / size**0.5 for size in (shape[2] // 16, 16))
    return evolve(_four_bit(shape, random), input_transform=InputTransform(left, right))


def _static(dtype: torch.dtype, matrices: int, zero_point: float | None = None) -> InputQuantization:
    scale = torch.linspace(0.03, 0.04, matrices) if dtype == torch.int8 else torch.linspace(0.01, 0.02, matrices)
    zero_points = None if zero_point is None else torch.full((matrices,), zero_point)
    return InputQuantization(dtype, scale, zero_point=zero_points)


def _by_token(dtype: torch.dtype, matrices: int) -> InputQuantization:
    return InputQuantization(dtype)


_int8, _fp8 = partial(_by_token, torch.int8), partial(_by_token, FP8)
_Kind = tuple[Callable[[Shape, torch.Generator], Weight], Callable[[int], InputQuantization] | None]

# How each kind's weight is made, and the rounding of inputs that its checkpoints ask for.
WEIGHT_KINDS: dict[str, _Kind] = {
    "w8a8": (_eight_bit, _int8),
    "w8a8_static": (_eight_bit, partial(_static, torch.int8, zero_point=-9.0)),
    "w8a8_asymmetric": (_eight_bit, lambda _: InputQuantization(torch.int8, symmetric=False)),
    "w8a8_groups": (partial(_eight_bit, group=32), lambda _: InputQuantization(torch.int8, group=32)),
    "w8a16": (_eight_bit, None),
    "w8a16_groups": (partial(_eight_bit, group=32), None),
    "w8a16_zero_points": (_int8_with_zero_points, None),
    "w8a16_groups_zero_points": (partial(_int8_with_zero_points, group=64), None),
    "w4a8": (_four_bit, _int8),
    "w4a8_groups": (partial(_four_bit, group=32), _int8),
    "w4a8_fp8": (partial(_four_bit, group=128, scale_dtype=torch.bfloat16), _fp8),
    "w4a8_levels": (_uneven_levels, lambda _: InputQuantization(torch.int8, group=64)),
    "w4a16": (_four_bit, None),
    "w4a16_groups": (partial(_four_bit, group=32, scale_dtype=torch.bfloat16), None),
    "awq": (_awq, None),
    "flatquant": (_flatquant, lambda _: InputQuantization(torch.int8, bits=4, clip=0.9)),
    "fp8": (partial(_eight_bit, dtype=FP8), _fp8),
    "fp8_static": (partial(_eight_bit, dtype=FP8), partial(_static, FP8)),
    "fp8_blocks": (partial(_eight_bit, dtype=FP8, rows=128, group=128), lambda _: InputQuantization(FP8, group=128)),
    "fp8_blocks_e8m0": (
        partial(_eight_bit, dtype=FP8, rows=128, group=128),
        lambda _: InputQuantization(FP8, group=128, scale_dtype=E8M0),
    ),
    "mxfp4": (_mxfp4, lambda _: InputQuantization(E2M1, group=32, scale_dtype=E8M0, clip=6 / 7)),
    "nvfp4": (
        _nvfp4,
        lambda count: InputQuantization(E2M1, group=16, scale_dtype=FP8, global_scale=torch.full((count,), 2e-3)),
    ),
}


def quantized_weight(kind: str, shape: Shape, *, rounds_inputs: bool = True, seed: int = 0) -> Weight:
    """A weight on the host, whose products with inputs near 1 in size are near 1 too."""
    make, rounding = WEIGHT_KINDS[kind]
    weight = make(shape, torch.Generator().manual_seed(seed))
    return evolve(weight, input_quantization=rounding(shape[0])) if rounding and rounds_inputs else weight


CACHE_KINDS = "int8_by_token", "fp8_by_token", "fp8_static", "int8_static", "int8_latent"


def cache_format(
    kind: str, dtype: torch.dtype, heads: int, key_size: int, value_size: int, latent: bool
) -> CacheFormat:
    """A format for keys and values near 1 in size, with its scales on the host. `key_size` is that of a whole key.

    `int8_static` has a scale and a zero point for each channel, as ModelSlim's C8 does. `int8_latent` has one scale for
    the values' part and stores the keys' part as it is, as its FAKQuant does.
    """
    site = CacheSite(
        name="",
        dtype=dtype,
        asked=kind,
        heads=range(heads),
        all_heads=heads,
        key_size=key_size - value_size * latent,
        value_size=value_size,
        is_latent=latent,
    )

    def encoding(size: int, factor: float) -> CacheEncoding:
        steps = torch.arange(heads * size).view(heads, size)
        return {
            "int8_by_token": CacheEncoding(torch.int8),
            "fp8_by_token": CacheEncoding(FP8),
            "fp8_static": CacheEncoding(FP8, torch.full((heads, size), 0.01 * factor)),
            "int8_static": CacheEncoding(torch.int8, (0.03 + steps % 7 / 400) * factor, (steps % 11 - 5).float()),
            "int8_latent": CacheEncoding(torch.int8, torch.full((heads, size), 0.03)),
        }[kind]

    keys = CacheEncoding(dtype) if kind == "int8_latent" else encoding(site.key_size, 1.25)
    return CacheFormat(site, keys, encoding(value_size, 1.0))
