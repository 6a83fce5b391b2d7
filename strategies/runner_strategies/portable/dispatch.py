"""The bookkeeping around experts that are spread over ranks."""

import torch
from torch import Tensor


def drop_padding(out: Tensor, ids: Tensor, counts: Tensor, first: int) -> None:
    rows = torch.arange(first, first + len(ids) // len(counts), dtype=torch.int32, device=ids.device)
    out.copy_(torch.where((rows < counts[:, None]).view(-1, 1), ids, -1))


def map_experts(out: Tensor, ids: Tensor, table: Tensor) -> None:
    """An id of -1 counts from the end, and so reads the table's last row."""
    if (columns := table.shape[1]) > 1:
        ids = ids * columns + torch.arange(len(ids), dtype=torch.int32, device=ids.device)[:, None] % columns
    out.copy_(table.flatten()[ids])


def count_choices(load: Tensor, ids: Tensor) -> None:
    load.index_add_(0, ids.clamp(min=0).flatten(), (ids >= 0).flatten().int())


def pack_tokens(
    packed: tuple[Tensor, Tensor, Tensor],
    counts: Tensor,
    places: Tensor,
    tokens: tuple[Tensor, Tensor, Tensor],
    destinations: Tensor,
) -> None:
    """It reads values on the host."""
    x, weights, ids = tokens
    places.fill_(-1)
    for rank in range(len(counts)):
        is_there = (ids >= 0) & (destinations[ids] == rank)
        sent = is_there.any(1).nonzero()[:, 0]
        counts[rank], places[sent, rank] = len(sent), torch.arange(len(sent))
        for out, rows in zip(packed, (x, weights, torch.where(is_there, ids, -1)), strict=True):
            out[rank, : len(sent)] = rows[sent]


def sum_returned(out: Tensor, returned: Tensor, places: Tensor) -> None:
    terms = returned[torch.arange(len(returned), device=out.device), places]
    out.copy_(torch.where(places[..., None] >= 0, terms.float(), 0).sum(1))
