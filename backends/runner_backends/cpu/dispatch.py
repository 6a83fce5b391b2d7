"""The cpu backend's kernels that sort tokens for experts on other ranks."""

import torch
from torch import Tensor

from runner_backends import HostBackend
from runner_backends.cpu.library import Library
from runner_strategies import Backend, kernel


def _are_int64(ids: Tensor) -> bool:
    return ids.dtype == torch.int64


class DispatchKernels(HostBackend):
    """With these, a graph with experts on several ranks needs no Python."""

    library: Library

    @kernel(Backend.drop_padding, when=_are_int64)
    def _drop_padding(self, ids: Tensor, counts: Tensor, first: int = 0) -> Tensor:
        out = self.empty(*ids.shape, dtype=ids.dtype)
        self.library.launch("drop_padding", out, ids, counts, first)
        return out

    @kernel(Backend.map_experts, when=_are_int64)
    def _map_experts(self, ids: Tensor, table: Tensor) -> Tensor:
        out = self.empty(*ids.shape, dtype=ids.dtype)
        self.library.launch("map_experts", out, ids, table)
        return out

    @kernel(Backend.count_choices)
    def _count_choices(self, load: Tensor, ids: Tensor) -> None:
        self.library.launch("count_choices", load, ids)

    @kernel(Backend.pack_tokens, when=_are_int64)
    def _pack_tokens(
        self, x: Tensor, weights: Tensor, ids: Tensor, destinations: Tensor, ranks: int
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor, Tensor]:
        packed_x, packed_weights, packed_ids = (
            self.empty(ranks, *rows.shape, dtype=rows.dtype) for rows in (x, weights, ids)
        )
        packed = packed_x, packed_weights, packed_ids
        counts, places = self.empty(ranks, dtype=torch.int64), self.empty(len(x), ranks, dtype=torch.int64)
        self.library.launch("pack_tokens", *packed, counts, places, x, weights, ids, destinations)
        return packed, counts, places

    @kernel(Backend.sum_returned)
    def _sum_returned(self, returned: Tensor, places: Tensor) -> Tensor:
        out = self.empty(*returned.shape[1:], dtype=returned.dtype)
        self.library.launch("sum_returned", out, returned, places)
        return out
