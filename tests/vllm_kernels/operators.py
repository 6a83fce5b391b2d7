"""The list of emulated operators, their schemas, and what their checks share."""

import mmap
import re
from functools import cache
from pathlib import Path

import torch
import vllm
from vllm.platforms import current_platform

LIBRARIES = {
    "_C": "_C_stable_libtorch",
    "_C_cache_ops": "_C_stable_libtorch",
    "_moe_C": "_moe_C_stable_libtorch",
    "_flashmla_C": "_flashmla_C",
    "_flashmla_extension_C": "_flashmla_extension_C",
    "_vllm_fa2_C": "vllm_flash_attn/_vllm_fa2_C",
    "_vllm_fa3_C": "vllm_flash_attn/_vllm_fa3_C",
}
HALF = (torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
OPERATORS = {}


def operator(namespace):
    """Makes the function the stand-in for the operator of its name."""

    def add(function):
        OPERATORS[namespace, function.__name__] = function
        return function

    return add


def _library(namespace):
    with (Path(vllm.__file__).parent / f"{LIBRARIES[namespace]}.abi3.so").open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@cache
def marlin_variants(namespace):
    """The ids of the input's, the values' and the scales' types, and the group size, of each compiled Marlin kernel.

    They are among the template's arguments, which are part of the kernel's symbol.
    """
    with _library(namespace) as data:
        symbols = set(re.findall(rb"6MarlinI((?:L[lib]n?\d+E)+)", data))
    variants = ([int(n.replace(b"n", b"-")) for n in re.findall(rb"n?\d+", symbol)] for symbol in symbols)
    return {(x, values, scales, max(16 * tiles, -1)) for x, values, _, scales, *_, tiles, _ in variants}


@cache
def schema(namespace, name):
    """The libraries cannot be loaded without a driver, but each holds its schemas as text."""
    with _library(namespace) as data:
        return re.search(b"\0(" + name.encode() + rb"\([^\0]*->[^\0]*)", data)[1].decode()


def capability():
    return current_platform.get_device_capability().to_int()


def check_rows(*tensors, aligned=True):
    """The kernels read dense rows, and most of them 16 bytes at a time."""
    for x in tensors:
        assert x.stride(-1) == 1, "the last dimension must be dense"
        starts = [x.storage_offset(), *x.stride()[:-1]]
        assert not aligned or all(start * x.itemsize % 16 == 0 for start in starts), "rows must be aligned to 16 bytes"


def check_int32(x, *shape):
    assert x.dtype == torch.int32, f"expected int32, not {x.dtype}"
    assert x.shape == shape, f"expected the shape {shape}, not {x.shape}"
    assert x.stride(-1) == 1
