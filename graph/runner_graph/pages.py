"""Maps pages from the operating system, and controls when freed memory goes back to it."""

import ctypes
import mmap

import torch
from torch import Tensor

LARGEST_REUSED = 32 << 20  # bytes; malloc maps a larger block afresh each time
_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _advise(tensor: Tensor, advice: int) -> None:
    """Calls `madvise`. Errors are ignored, because a system without huge pages works without the advice."""
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), advice)


def prefer_huge_pages(tensor: Tensor) -> None:
    """Asks for huge pages for a contiguous tensor. Call it before the tensor is first written."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(tensor, mmap.MADV_HUGEPAGE)


def release_pages(tensor: Tensor) -> None:
    """Gives back the whole pages within a contiguous tensor. They stay mapped, and are fresh when next touched."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE - start
    if size > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def map_pages(size: int, *, sparse: bool = False) -> mmap.mmap:
    """Maps zeroed bytes, which take no memory until they are touched.

    Huge pages are preferred. With `sparse` they are avoided, so that a scattered write takes only a small page.
    """
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if not sparse:
        prefer_huge_pages(torch.frombuffer(pages, dtype=torch.int8))
    elif hasattr(mmap, "MADV_NOHUGEPAGE"):
        _advise(torch.frombuffer(pages, dtype=torch.int8), mmap.MADV_NOHUGEPAGE)
    return pages


def reuse_freed_memory() -> None:
    """Makes glibc keep freed blocks.

    By default it unmaps a layer's activations, and the next layer faults the pages in again.
    """
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * LARGEST_REUSED)


def release_freed_memory() -> None:
    """Makes glibc return the free pages that lie between blocks in use, which it would otherwise keep."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
