"""A batch as latent attention takes it: decoding requests together, then each prefill with its context."""

from attrs import frozen
from torch import Tensor

from runner_strategies import Batch, Sequences, starts_of

Span = tuple[int, int]  # positions, from and up to


@frozen(eq=False)
class PrefillRequest:
    tokens: slice  # within the prefill part
    blocks: Tensor  # [blocks] its row of the block table
    new: Span
    context: tuple[Span, ...]  # earlier positions, in chunks that fit the workspace


@frozen(eq=False)
class PrefillPart:
    tokens: slice  # within the batch
    slots: Tensor  # [prefill tokens]
    requests: tuple[PrefillRequest, ...]


@frozen(eq=False)
class MLAMetadata:
    decode: Sequences | None  # the batch's first tokens
    prefill: PrefillPart | None


def decode_part(batch: Batch, sequences: Sequences, count: int) -> Sequences | None:
    return sequences.first(count, int(batch.query_lens[:count].sum())) if count else None


def context_chunks(length: int, workspace: int) -> tuple[Span, ...]:
    return tuple((start, min(start + workspace, length)) for start in range(0, length, workspace))


def prefill_part(batch: Batch, sequences: Sequences, first: int, workspace: int) -> PrefillPart | None:
    if first == len(batch.rows):
        return None
    if (batch.positions_bound + batch.query_lens <= batch.prefill_lens)[first:].all():  # no draft has been in flight
        ends = (batch.positions_bound + batch.query_lens).tolist()
    else:
        ends = sequences.kv_lens.on_host()
    starts = starts_of(batch.query_lens).tolist()
    requests = []
    for index in range(first, len(batch.rows)):
        tokens = slice(starts[index] - starts[first], starts[index + 1] - starts[first])
        cached = ends[index] - (tokens.stop - tokens.start)
        blocks = sequences.block_table[index]
        requests.append(PrefillRequest(tokens, blocks, (cached, ends[index]), context_chunks(cached, workspace)))
    tokens = slice(starts[first], starts[-1])
    return PrefillPart(tokens, sequences.slots[tokens], tuple(requests))
