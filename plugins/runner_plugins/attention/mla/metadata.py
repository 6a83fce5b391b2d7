"""A batch as latent attention takes it: absorbed requests together, then each expanded one with its context."""

from attrs import frozen
from torch import Tensor

from runner_strategies import Batch, Sequences, starts_of

Span = tuple[int, int]
"""A run of positions: the first, and the one after the last."""


@frozen(eq=False)
class PrefillRequest:
    """A request whose latents are expanded into keys and values."""

    tokens: slice
    """Where its tokens are in the batch."""
    blocks: Tensor
    """[blocks]: its row of the block table."""
    new: Span
    """The positions of this step's tokens."""
    context: tuple[Span, ...]
    """The earlier positions, in chunks that fit the workspace."""


@frozen(eq=False)
class PrefillPart:
    """How a batch divides between absorbed attention and expanded attention."""

    absorbed: Sequences
    """The batch's leading requests, which attend in the latent's space."""
    requests: tuple[PrefillRequest, ...]
    """The remaining requests, which are expanded."""


@frozen(eq=False)
class MLAMetadata:
    """What the latent attention layers read in one step."""

    sequences: Sequences
    """The whole batch."""
    prefill: PrefillPart | None = None
    """None if no request is expanded."""


def context_chunks(length: int, workspace: int) -> tuple[Span, ...]:
    """Cuts the first `length` positions into runs of at most `workspace`."""
    return tuple((start, min(start + workspace, length)) for start in range(0, length, workspace))


def prefill_part(batch: Batch, sequences: Sequences, first: int, workspace: int) -> PrefillPart | None:
    """Expands the requests from index `first` on. Returns None if there are none."""
    if first == len(batch.rows):
        return None
    cached = batch.positions_bound
    # Past its prompt, a request may have had drafts rejected. Only the device knows its exact position then.
    if not batch.exact and (cached + batch.query_lens > batch.prefill_lens)[first:].any():
        cached = batch.anchors.cpu().numpy()[batch.rows] + batch.offsets
    starts = starts_of(batch.query_lens).tolist()
    requests = []
    for index, start in enumerate(cached[first:].tolist(), first):
        tokens, new = slice(starts[index], starts[index + 1]), (start, start + int(batch.query_lens[index]))
        requests.append(PrefillRequest(tokens, sequences.block_table[index], new, context_chunks(start, workspace)))
    absorbed = sequences.first(first, starts[first])
    if absorbed.max_query_len is not None:  # the expanded queries had set the bound
        absorbed.query_starts.longest_run = int(batch.query_lens[:first].max(initial=1))
    return PrefillPart(absorbed, tuple(requests))
