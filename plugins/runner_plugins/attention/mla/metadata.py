"""A batch as latent attention takes it: absorbed requests together, then each expanded one with its context."""

from attrs import frozen
from torch import Tensor

from runner_strategies import Batch, Sequences, starts_of

Span = tuple[int, int]  # positions, from and up to


@frozen(eq=False)
class PrefillRequest:
    tokens: slice  # within the batch
    blocks: Tensor  # [blocks] its row of the block table
    new: Span
    context: tuple[Span, ...]  # earlier positions, in chunks that fit the workspace


@frozen(eq=False)
class PrefillPart:
    absorbed: Sequences  # the requests before it
    requests: tuple[PrefillRequest, ...]


@frozen(eq=False)
class MLAMetadata:
    sequences: Sequences
    prefill: PrefillPart | None = None


def context_chunks(length: int, workspace: int) -> tuple[Span, ...]:
    return tuple((start, min(start + workspace, length)) for start in range(0, length, workspace))


def prefill_part(batch: Batch, sequences: Sequences, first: int, workspace: int) -> PrefillPart | None:
    if first == len(batch.rows):
        return None
    cached = batch.positions_bound
    if (cached + batch.query_lens > batch.prefill_lens)[first:].any():  # drafts may have been rejected since
        cached = batch.anchors.cpu().numpy()[batch.rows] + batch.offsets
    starts = starts_of(batch.query_lens).tolist()
    requests = []
    for index, start in enumerate(cached[first:].tolist(), first):
        tokens, new = slice(starts[index], starts[index + 1]), (start, start + int(batch.query_lens[index]))
        requests.append(PrefillRequest(tokens, sequences.block_table[index], new, context_chunks(start, workspace)))
    return PrefillPart(sequences.first(first, starts[first]), tuple(requests))
