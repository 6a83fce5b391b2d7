"""Divides a batch's tokens between ranks."""

import numpy as np
from attrs import evolve, frozen

from runner_strategies import Batch, Ints, starts_of


@frozen(eq=False)
class Pieces:
    """Runs of consecutive tokens, in the batch's order. Each lies within one query, and goes to one rank."""

    requests: Ints  # index into the batch
    offsets: Ints  # from the query's first token
    lengths: Ints
    ranks: Ints

    def rank_of_each_token(self) -> Ints:
        """Returns the rank that computes each token of the batch."""
        return self.ranks.repeat(self.lengths)


def zigzag_pieces(query_lens: Ints, decodes: int, ranks: int) -> Pieces:
    """Cuts each prefill query into `2 * ranks` pieces, and assigns them in zigzag order.

    Later tokens attend to more keys, so a rank gets one early piece and the matching late one. With 2 ranks, the four
    pieces go to ranks 0, 1, 1 and 0. A decoding request is not cut. Each request starts one rank further on, which
    spreads decoding requests and short prompts.
    """
    cuts = query_lens[:, None] * np.arange(2 * ranks + 1) // (2 * ranks)
    cuts[:decodes, 1:] = query_lens[:decodes, None]
    lengths = np.diff(cuts)
    requests, pieces = lengths.nonzero()
    owners = (np.minimum(pieces, 2 * ranks - 1 - pieces) + requests) % ranks
    return Pieces(requests, cuts[requests, pieces], lengths[requests, pieces], owners)


def share_of(batch: Batch, pieces: Pieces, rank: int) -> Batch:
    """Returns one rank's batch. Each piece becomes a request of its own, with the earlier pieces as its context."""
    is_local = pieces.ranks == rank
    requests, offsets, lengths = pieces.requests[is_local], pieces.offsets[is_local], pieces.lengths[is_local]
    part = batch.take(requests)
    first_draft = part.query_lens - part.draft_lens
    return evolve(
        part,
        query_lens=lengths,
        draft_lens=np.clip(offsets + lengths - first_draft, 0, lengths),
        offsets=part.offsets + offsets,
        positions_bound=part.positions_bound + offsets,
        num_decodes=int((requests < batch.num_decodes).sum()),
    )


def gathered_order(owners: Ints) -> tuple[Ints, int]:
    """Returns each token's index in the all-gathered result, and the length to which every share is padded."""
    counts = np.bincount(owners)
    longest = int(counts.max())
    index_in_share = np.empty_like(owners)
    sorted_by_rank = np.argsort(owners, kind="stable")
    index_in_share[sorted_by_rank] = np.arange(len(owners)) - starts_of(counts)[:-1].repeat(counts)
    return owners * longest + index_in_share, longest
