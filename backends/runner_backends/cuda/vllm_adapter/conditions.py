"""Facts about the GPU and about operands, by which several kernels are chosen."""

import torch
from torch import Tensor
from vllm.platforms import current_platform

from runner_strategies import AnyWeight, InputQuantization, KVCache, Weight

HALF_TYPES = (torch.bfloat16, torch.float16)
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP8_TILES = 32, 64, 128


def capability() -> int:
    """The GPU's compute capability, as in 90."""
    found = current_platform.get_device_capability()
    return 0 if found is None else found.to_int()


def is_unquantized(weight: AnyWeight) -> bool:
    """Whether it is a plain stack of matrices."""
    return isinstance(weight, Weight) and weight.is_simple and weight.scales is None


def is_by_channel(weight: Weight) -> bool:
    """Whether each output has one scale."""
    return weight.block == (1, weight.inputs)


def is_w8a8(weight: AnyWeight, capability: int) -> bool:
    """Whether its values and inputs have the same 8-bit type, in a form that vLLM's kernels multiply on this GPU."""
    if not isinstance(weight, Weight) or (rounding := weight.input_quantization) is None:
        return False
    extras = weight.bits, weight.zero_points, weight.output_scales, weight.input_transform
    if weight.scales is None or any(extra is not None for extra in extras):
        return False
    has_type = rounding.dtype == torch.int8 or (rounding.dtype == FP8 and capability >= 89)  # FP8 needs Ada or later
    if not has_type or rounding.dtype != weight.values.dtype or rounding.bits != 8 or rounding.clip != 1:
        return False
    if is_by_channel(weight) and rounding.group is None:
        return rounding.scale_dtype == torch.float32 and (rounding.dtype == torch.int8 or not has_zero_point(rounding))
    rows, group = weight.block
    has_tiles = rows in FP8_TILES and group in FP8_TILES and weight.inputs % group == 0
    has_scales = is_symmetric_and_dynamic(rounding) and rounding.scale_dtype in (torch.float32, E8M0)
    return rounding.dtype == FP8 and has_tiles and has_scales and rounding.group == group


def has_zero_point(rounding: InputQuantization) -> bool:
    """Whether a rounded input of 0 may mean another number."""
    return not rounding.symmetric if rounding.scale is None else rounding.zero_point is not None


def is_symmetric_and_dynamic(rounding: InputQuantization) -> bool:
    """Whether each token or group is only divided by a scale that is found from it."""
    return rounding.scale is None and rounding.symmetric


def is_aligned(*tensors: Tensor) -> bool:
    """Whether every row starts at a multiple of 16 bytes. Many of vLLM's kernels assume it without checking."""
    for tensor in tensors:
        offsets = tensor.storage_offset()
        for stride in tensor.stride()[:-1]:
            offsets |= stride
        if offsets * tensor.itemsize % 16:
            return False
    return True


def is_latent(cache: KVCache) -> bool:
    """Whether the values are the leading part of the keys."""
    keys, values = cache.keys, cache.values
    return bool(
        keys.untyped_storage() is values.untyped_storage()
        and keys.storage_offset() == values.storage_offset()
        and keys.stride() == values.stride()
    )
