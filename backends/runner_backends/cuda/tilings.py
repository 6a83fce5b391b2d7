"""How the attention kernel divides its work, by the layer's width and the kind of GPU."""

from functools import cache

import torch
import triton
from attrs import frozen


@frozen
class Tiling:
    """How one variant of `attend` divides its work."""

    rows: int
    """The (token, head) queries in a program."""
    step: int
    """The keys in a turn of its loop."""
    warps: int
    stages: int
    """The stages of Triton's pipeline, which copies the next keys while it multiplies."""
    clear: bool = False
    """Whether the keys that all its queries see get a loop without a mask. That pays in prefill."""


Tilings = dict[int, tuple[Tiling, Tiling]]
"""The tilings for few queries and for many, by the most lanes that a key and a value may take together."""

# These need at most the 99 KiB of shared memory that every GPU since Ampere has.
ANY_GPU: Tilings = {
    256: (Tiling(16, 64, 4, 3), Tiling(128, 64, 8, 2)),
    320: (Tiling(16, 32, 4, 3), Tiling(128, 32, 8, 2)),
    512: (Tiling(16, 32, 4, 3), Tiling(32, 32, 4, 2)),
    576: (Tiling(16, 32, 4, 3), Tiling(32, 32, 8, 2)),
}
# These come from a sweep on an H100. The widest spill a few registers, and are still ahead.
HOPPER: Tilings = {
    128: (Tiling(16, 64, 4, 4), Tiling(64, 128, 4, 3, clear=True)),
    256: (Tiling(16, 64, 4, 4), Tiling(128, 64, 8, 3, clear=True)),
    320: (Tiling(16, 32, 4, 3), Tiling(128, 64, 8, 3, clear=True)),
    512: (Tiling(16, 32, 4, 3), Tiling(128, 32, 8, 3, clear=True)),
    576: (Tiling(16, 32, 4, 3), Tiling(32, 32, 4, 3)),
}
WIDEST_CODED = 256  # for Hopper's tilings; an 8-bit cache is widened in registers, which leaves fewer
SMALLEST = Tiling(16, 16, 8, 2)
FLOAT32_COST = 8  # in lanes; exact products in float32 use no tensor cores, and keep their operands in registers


@cache
def _is_hopper() -> bool:
    return not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch == 90


def tilings_for(lanes: int, dtype: torch.dtype, is_coded: bool) -> tuple[Tiling, Tiling]:
    """The tilings for few queries and for many, of a layer whose key and value take this many lanes."""
    table = HOPPER if _is_hopper() and dtype != torch.float32 and not (is_coded and lanes > WIDEST_CODED) else ANY_GPU
    lanes *= FLOAT32_COST if dtype == torch.float32 else 1
    return next((pair for widest, pair in table.items() if lanes <= widest), (SMALLEST, SMALLEST))
