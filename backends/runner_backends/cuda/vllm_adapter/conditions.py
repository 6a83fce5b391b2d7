"""Facts about the GPU and about operands, by which several kernels are chosen."""

import torch
from torch import Tensor
from vllm.platforms import current_platform

from runner_strategies import AnyWeight, KVCache, Weight

HALF_TYPES = (torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn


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


def is_8_bit(weight: AnyWeight, capability: int) -> bool:
    """Whether it is in a format that vLLM's kernels read on this GPU. FP8 needs Ada or later."""
    if not isinstance(weight, Weight) or not weight.is_simple or weight.scales is None:
        return False
    if weight.values.dtype == torch.int8:
        return is_by_channel(weight)
    has_whole_groups = weight.block[1] in (32, 64, 128) and weight.inputs % weight.block[1] == 0
    has_tiles = has_whole_groups and weight.block[0] in (32, 64, 128)
    return weight.values.dtype == FP8 and capability >= 89 and (is_by_channel(weight) or has_tiles)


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
