"""NZ, Ascend's tiled layout. The values stay as they are here, but each tensor in NZ has its storage's rank.

The cast converts a whole storage, in the shape that it was allocated with, and adds two dimensions. A view keeps that
storage. So one matrix of a stack still has five dimensions, which the operators for a matrix refuse.
"""

import functools
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ascend.attention import HALVES
from ascend.runtime import Device
from ascend.wheel import KEPT

ALLOCATED_RANKS, NZ_RANKS = WeakKeyDictionary(), {}  # by storage, and by its address


class _NotingAllocations(TorchDispatchMode):
    """In inference mode a view does not know its base, so this notes each storage's rank when it first appears."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._note((args, kwargs))
        return self._note(func(*args, **(kwargs or {})))

    def _note(self, tree):
        for tensor in (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)):
            ALLOCATED_RANKS.setdefault(tensor.untyped_storage(), tensor.dim())
        return tree


def noting_allocations(function):
    @functools.wraps(function)
    def noted(*arguments):
        with _NotingAllocations():
            return function(*arguments)

    return noted


def npu_format_cast(input, acl_format):
    if acl_format == 2:
        assert is_nz(input)
        assert input.dtype != torch.int32, "the cast knows no int4"
        return input.clone()
    assert (acl_format, Device.current.config.allow_internal_format) == (29, True)
    assert input.dtype in (*HALVES, torch.int8)
    assert input.is_contiguous()
    assert input.untyped_storage() in ALLOCATED_RANKS, "only `NpuBackend.pack` is watched for views"
    KEPT.append(cast := input.clone())  # so that no other tensor gets its address
    Device.current.nz.add(cast.data_ptr())
    NZ_RANKS[cast.data_ptr()] = ALLOCATED_RANKS[input.untyped_storage()] + 2
    return cast


def is_nz(weight):
    """Also checks that a weight in NZ has the storage that its own shape implies."""
    rank = NZ_RANKS.get(weight.untyped_storage().data_ptr())
    assert rank in (None, weight.dim() + 2), f"a weight of {weight.dim()} dimensions has NZ storage of {rank}"
    return rank is not None


def checking_nz(product):
    """For torch's own product, which reads NZ too."""

    @functools.wraps(product)
    def checked(x, weight, **keywords):
        assert not is_nz(weight) or 1 not in weight.shape, "the product cannot read NZ with one row or column"
        return product(x, weight, **keywords)

    return checked
