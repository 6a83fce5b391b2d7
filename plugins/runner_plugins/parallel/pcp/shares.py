"""Dealing a batch's tokens out to ranks."""

import numpy as np
from attrs import evolve, frozen

from runner_strategies import Batch, Ints, starts_of


@frozen(eq=False)
class Pieces:
    """Runs of tokens, each within one request's query, in the batch's order."""

    requests: Ints  # index into the batch
    offsets: Ints  # from the query's first token
    lengths: Ints
    ranks: Ints

    def tokens_by_rank(self) -> Ints:
        """For each token of the batch, the rank that computes it."""
        return self.ranks.repeat(self.lengths)


def deal(query_lens: Ints, decodes: int, ranks: int) -> Pieces:
    """A prompt is cut into two pieces for each rank. Whoever gets an early, cheap piece also gets a late, dear one.

    A decoding request stays whole. Each request starts at the next rank, which spreads those and short prompts.
    """
    cuts = query_lens[:, None] * np.arange(2 * ranks + 1) // (2 * ranks)
    cuts[:decodes, 1:] = query_lens[:decodes, None]
    lengths = np.diff(cuts)
    requests, pieces = lengths.nonzero()
    owners = (np.minimum(pieces, 2 * ranks - 1 - pieces) + requests) % ranks
    return Pieces(requests, cuts[requests, pieces], lengths[requests, pieces], owners)


def share_of(batch: Batch, pieces: Pieces, rank: int) -> Batch:
    """Each piece is a request of its own, whose past includes the pieces before it."""
    own = pieces.ranks == rank
    part, offsets = batch.take(pieces.requests[own]), pieces.offsets[own]
    return evolve(
        part,
        query_lens=pieces.lengths[own],
        draft_lens=np.clip(offsets + pieces.lengths[own] - (part.query_lens - part.draft_lens), 0, pieces.lengths[own]),
        offsets=part.offsets + offsets,
        positions_bound=part.positions_bound + offsets,
        num_decodes=int((pieces.requests[own] < batch.num_decodes).sum()),
    )


def gathered_order(owners: Ints) -> tuple[Ints, int]:
    """Where each token lies once all shares are padded to the longest and joined, and that length."""
    counts = np.bincount(owners)
    longest = int(counts.max())
    places = np.empty_like(owners)
    places[np.argsort(owners, kind="stable")] = np.arange(len(owners)) - starts_of(counts)[:-1].repeat(counts)
    return owners * longest + places, longest
