"""One linear layer's slots for adapters, and this rank's share of an adapter's matrices."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_strategies import Backend, LayerAdapters, LowRank, Refusal

ALIGNMENT = 512  # bytes
Matrices = Mapping[int, tuple[Tensor, Tensor]]  # by the layer's part: A, and B transposed and scaled


@frozen
class Shard:
    """The slice of an axis that this rank holds."""

    whole: int
    start: int
    size: int

    @classmethod
    def of(cls, whole: int, size: int, rank: int, ranks: int) -> "Shard":
        """If there are fewer slices than ranks, as with few KV heads, neighbouring ranks hold the same."""
        return cls(whole, rank * (whole // size) // ranks * size, size)

    def cut(self, matrix: Tensor) -> Tensor:
        return matrix[:, self.start : self.start + self.size]


class AdaptedLayer:
    """`parts` are the outputs of each projection that the layer fuses."""

    def __init__(
        self, backend: Backend, inputs: Shard, parts: Sequence[Shard], like: Tensor, token_slots: Tensor
    ) -> None:
        """`like` is [slots, highest rank], with the adapters' type. It has no memory; see `allocate_slots`."""
        self._inputs, self._parts, (slots, self._rank) = inputs, parts, like.shape
        widths = tuple(part.size for part in parts)
        self._starts = list(accumulate(widths, initial=0))
        low_rank = LowRank(
            down=like.new_zeros(slots, 1, len(parts) * self._rank, inputs.size),
            up=like.new_zeros(slots, 1, self._rank, sum(widths)),
            ranks=torch.zeros(slots, dtype=torch.int32, device=backend.device),
            widths=widths,
            starts=backend.upload(np.array(self._starts[:-1], dtype=np.int32)),
        )
        self.adapters = LayerAdapters(backend, low_rank, token_slots)

    def share_of(
        self, name: str, a: Tensor, b: Tensor, index: int, modules: int
    ) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
        """The entries of `Matrices` for one of the `modules` that a checkpoint has in the layer's place."""
        covered = self._parts_of(index, modules)
        wanted = sum(self._parts[part].whole for part in covered), self._inputs.whole
        if a.dim() != 2 or b.shape[1:] != a.shape[:1] or (len(b), a.shape[1]) != wanted:
            shapes = f"its A is {list(a.shape)} and its B {list(b.shape)}"
            raise Refusal(f"{name} has {wanted[1]} inputs and {wanted[0]} outputs in this model, but {shapes}")
        if len(a) > self._rank:
            raise Refusal(f"{name} has rank {len(a)}, and --max-lora-rank is {self._rank}")
        dtype = self.adapters.low_rank.down.dtype
        if not (a.to(dtype).isfinite().all() and b.to(dtype).isfinite().all()):
            raise Refusal(f"{name} has values that are not finite in {dtype}")
        down = self._inputs.cut(a).to(dtype, copy=True)
        for part, rows in zip(covered, b.split([self._parts[part].whole for part in covered]), strict=True):
            yield part, (down, self._parts[part].cut(rows.T).to(dtype).contiguous())

    def _parts_of(self, index: int, modules: int) -> range:
        """A checkpoint may fuse some parts itself, as Qwen3.5 does. Its other modules are then the last parts."""
        fused = len(self._parts) - modules + 1
        return range(fused) if index == 0 else range(fused + index - 1, fused + index)

    def fill(self, slot: int, matrices: Matrices) -> None:
        low_rank = self.adapters.low_rank
        down, up = low_rank.down[slot, 0].zero_(), low_rank.up[slot, 0].zero_()
        for part, (a, b) in matrices.items():
            down[part * self._rank :][: len(a)].copy_(a)
            up[: len(b), self._starts[part] : self._starts[part + 1]].copy_(b)
        low_rank.ranks[slot : slot + 1].fill_(max((len(a) for a, _ in matrices.values()), default=0))


def allocate_slots(layers: Collection[AdaptedLayer], backend: Backend) -> Tensor | None:
    """Gives the layers' matrices their memory in one block, which a host can put on huge pages, and returns it."""
    if not layers:
        return None
    low_ranks = [layer.adapters.low_rank for layer in layers]
    matrices = [matrix for each in low_ranks for matrix in (each.down, each.up)]
    sizes = [-(-matrix.nbytes // ALIGNMENT) * ALIGNMENT for matrix in matrices]
    blocks = (memory := backend.allocate(sum(sizes))).split(sizes)
    placed = (
        block[: like.nbytes].view(like.dtype).view(like.shape) for block, like in zip(blocks, matrices, strict=True)
    )
    for layer, low_rank in zip(layers, low_ranks, strict=True):
        layer.adapters.low_rank = evolve(low_rank, down=next(placed), up=next(placed))
    return memory
