"""Asking the operating system for pages, and giving them back."""

import ctypes
import mmap

import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None)


def prefer_huge_pages(tensor: Tensor) -> None:
    """For a dense tensor that has not been touched yet. A system without them ignores it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)


def map_pages(size: int) -> mmap.mmap:
    """Zeroed bytes, which take no memory until they are touched."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    prefer_huge_pages(torch.frombuffer(pages, dtype=torch.int8))
    return pages


def release_freed_memory() -> None:
    """glibc keeps what is freed between blocks that are in use."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
