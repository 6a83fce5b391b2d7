"""Asking the operating system for pages, and giving them back."""

import ctypes
import mmap

import torch
from torch import Tensor

LARGEST_REUSED = 32 << 20  # bytes; malloc maps a larger block afresh each time
_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _advise(tensor: Tensor, advice: int) -> None:
    """A system without huge pages ignores advice about them."""
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), advice)


def prefer_huge_pages(tensor: Tensor) -> None:
    """For a dense tensor that has not been touched yet."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(tensor, mmap.MADV_HUGEPAGE)


def map_pages(size: int, *, sparse: bool = False) -> mmap.mmap:
    """Zeroed bytes, which take no memory until they are touched. If `sparse`, a touch takes only a small page."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if not sparse:
        prefer_huge_pages(torch.frombuffer(pages, dtype=torch.int8))
    elif hasattr(mmap, "MADV_NOHUGEPAGE"):
        _advise(torch.frombuffer(pages, dtype=torch.int8), mmap.MADV_NOHUGEPAGE)
    return pages


def reuse_freed_memory() -> None:
    """Otherwise glibc gives a layer's activations back, and the next layer faults the pages in again."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_REUSED)


def release_freed_memory() -> None:
    """glibc keeps what is freed between blocks that are in use."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
