"""Packing and unpacking 4-bit codes. In a `Weight`, a byte holds two inputs, the first in its low half."""

import torch
from torch import Tensor

from runner_strategies import StoredTensor

TWO_IN_A_BYTE = StoredTensor(torch.uint8, inputs=2)
OFFSET = 8  # of the codes for -8 to 7


def narrow_scales(group: int | None) -> StoredTensor:
    """One scale for each group of an output's inputs, in the checkpoint's own type."""
    return StoredTensor(torch.bfloat16, inputs=group, repeatable=True, keeps_type=True)


def expect_type(tensor: Tensor, *dtypes: torch.dtype) -> Tensor:
    """For a converter that reinterprets a tensor's bytes."""
    if tensor.dtype not in dtypes:
        raise ValueError(f"it has the type {tensor.dtype}, and should have {dtypes[0]}")
    return tensor


def as_bytes(words: Tensor) -> Tensor:
    """The bytes of int32 words, lowest first."""
    return expect_type(words, torch.int32).flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def split_bytes(packed: Tensor) -> Tensor:
    """uint8 [..., n] -> the codes, [..., 2 * n]."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_codes(codes: Tensor) -> Tensor:
    """The inverse of `split_bytes`."""
    if codes.shape[-1] % 2:
        raise ValueError(f"4-bit weights need an even number of inputs, not {codes.shape[-1]}")
    return codes[..., 0::2] | codes[..., 1::2] << 4


def pack_signed(values: Tensor) -> Tensor:
    """int8 values from -8 to 7, as codes in the encoding `offset`."""
    least, largest = expect_type(values, torch.int8).aminmax()
    if least < -OFFSET or largest >= OFFSET:
        raise ValueError("it is described as 4-bit, but has values outside -8 to 7")
    return join_codes((values + OFFSET).view(torch.uint8))


def without_padding(codes: Tensor, size: int, unit: int) -> Tensor:
    """Cuts the last dimension to `size`, if it was only padded to fill whole words of `unit`."""
    return codes[..., :size] if codes.shape[-1] == -(-size // unit) * unit else codes


def refuse_reordered_groups(groups: Tensor, shape: tuple[int, int]) -> dict[str, Tensor]:
    """A converter for `g_idx`, each input's group. It fills nothing."""
    if (groups.diff() < 0).any():
        raise ValueError("its groups are not runs of inputs (desc_act); quantise with a static order instead")
    return {}
