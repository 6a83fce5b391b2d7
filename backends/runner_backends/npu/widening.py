"""Reading an int8 cache with operators that take only 16 bits: the blocks in use are first copied and widened."""

from collections.abc import Iterator

import torch
from torch import Tensor

from runner_backends.npu.encoded import EncodedCache
from runner_backends.npu.requests import MOST_PADDING
from runner_graph import update_tasks
from runner_strategies import Backend, KVCache, Lengths, Partial, Scoring, Sequences

MOST_BYTES = 256 << 20  # of one copy, unless a single request needs more


def _most_blocks(cache: EncodedCache) -> int:
    site = cache.format.site
    return MOST_BYTES // (cache.block_size * cache.heads * (site.key_size + site.value_size) * site.dtype.itemsize)


def is_capturing() -> bool:
    """Whether a graph is being captured, so that no shape may depend on the step's lengths."""
    return update_tasks() is not None


def takes(cache: KVCache, sequences: Sequences, selected: Tensor | None = None) -> bool:
    """Whether a copy is the better way. The portable default needs little memory, and reads only selected keys."""
    if type(cache) is not EncodedCache:
        return False
    blocks = sequences.block_table.numel()
    if selected is not None and selected.numel() < blocks * cache.block_size:
        return False
    return blocks <= _most_blocks(cache) or not is_capturing()


def takes_index(cache: KVCache, sequences: Sequences, scores: Tensor | None) -> bool:
    """The same for the indexer. Its operator gives no scores, so a copy would then gain nothing."""
    return scores is None and takes(cache, sequences)


def _copy(cache: EncodedCache, table: Tensor, tokens: int) -> tuple[KVCache, Tensor]:
    """The table's blocks, and the table for the copy. Attention counts a block for each request of padding too."""
    spare = -(-tokens // MOST_PADDING)
    new_table = torch.arange(spare, spare + table.numel(), dtype=torch.int32, device=table.device).view(table.shape)
    return cache.widened(torch.cat([table.new_zeros(spare), table.flatten()])), new_table


def _runs(widths: list[int], most: int) -> Iterator[tuple[slice, int]]:
    """Runs of requests whose part of the block table has at most `most` blocks, with the width of that part."""
    first, widest = 0, 1
    for request, width in enumerate(widths):
        if request > first and (request + 1 - first) * max(widest, width) > most:
            yield slice(first, request), widest
            first, widest = request, 1
        widest = max(widest, width)
    yield slice(first, len(widths)), widest


def _part(lengths: Lengths, part: slice, less: int = 0) -> Lengths:
    lengths.on_host()  # this fills `known`
    assert lengths.known is not None
    return Lengths(lengths.device[part] - less, lengths.known[part] - less)


def _pieces(cache: EncodedCache, sequences: Sequences, tokens: int) -> Iterator[tuple[slice, KVCache, Sequences]]:
    """The batch in pieces: some tokens, a copy of their requests' blocks, and where those requests lie in the copy.

    A graph copies all that its block table has room for, in one piece. An eager step copies only what is in use.
    """
    starts, kv_lens, visible = sequences.query_starts, sequences.kv_lens, sequences.visible
    if is_capturing():
        copy, table = _copy(cache, sequences.block_table, tokens)
        yield slice(0, tokens), copy, Sequences(starts, kv_lens, table, sequences.slots, visible)
        return
    firsts = [*starts.on_host()[:-1], tokens]  # the last piece gets the padding
    widths = [-(-length // cache.block_size) for length in kv_lens.on_host()]
    for requests, width in _runs(widths, _most_blocks(cache)):
        own = slice(firsts[requests.start], firsts[requests.stop])
        if own.stop > own.start:
            copy, table = _copy(cache, sequences.block_table[requests, :width], own.stop - own.start)
            lengths = _part(starts, slice(requests.start, requests.stop + 1), own.start), _part(kv_lens, requests)
            yield own, copy, Sequences(*lengths, table, sequences.slots[own], visible and _part(visible, own))
            del copy  # before the next one is made


def attend(
    backend: Backend,
    query: Tensor,
    cache: EncodedCache,
    sequences: Sequences,
    scoring: Scoring,
    selected: Tensor | None,
) -> Partial:
    """`Backend.paged_attention`, by whichever kernel takes the copies."""
    parts = []
    for tokens, copy, requests in _pieces(cache, sequences, len(query)):
        own = None if selected is None else selected[tokens]
        parts.append(backend.paged_attention(query[tokens], copy, requests, scoring, selected=own))
        del copy  # before the next one is made
    if len(parts) == 1:
        return parts[0]
    lse = parts[0].lse if sequences.visible is None else torch.cat([part.lse for part in parts])
    return Partial(torch.cat([part.out for part in parts]), lse)


def index(
    backend: Backend, query: Tensor, weights: Tensor, cache: EncodedCache, sequences: Sequences, out: Tensor
) -> None:
    """`Backend.select_tokens`, by whichever kernel takes the copies."""
    for tokens, copy, requests in _pieces(cache, sequences, len(query)):
        backend.select_tokens(query[tokens], weights[tokens], copy, requests, out[tokens])
        del copy  # before the next one is made
