"""The arithmetic of pcp and dcp, for more ranks than this machine could run."""

from functools import reduce

import numpy as np
import torch
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.reference import ReferenceBackend
from runner_plugins.parallel.dcp.shard import Shard, best_of
from runner_plugins.parallel.pcp.shares import gathered_order, share_of, zigzag_pieces
from runner_strategies import Batch, Lengths, Scoring, Sequences
from support.operands import randn

RANKS = st.integers(1, 16)
INTERLEAVES = st.sampled_from([1, 2, 3, 16])
BACKENDS = st.sampled_from([ReferenceBackend(None), CpuBackend(CpuOptions(threads=1))])


def batch_of(decodes, prompts):
    """Both are lists of (tokens to compute, tokens before them)."""
    lens, cached = np.array(decodes + prompts).T
    rows = np.arange(len(lens))
    return Batch(
        request_ids=list(map(str, rows)),
        rows=rows,
        query_lens=lens,
        draft_lens=(lens - 1) * (rows < len(decodes)),
        prefill_lens=cached + lens,
        anchors=torch.from_numpy(cached),
        offsets=0 * rows,
        positions_bound=cached,
        exact=True,
        num_decodes=len(decodes),
    )


def tokens_of(batch):
    starts = batch.anchors.numpy()[batch.rows] + batch.offsets
    assert (starts == batch.positions_bound).all()
    return [
        (row, start + i) for row, start, n in zip(batch.rows, starts, batch.query_lens, strict=True) for i in range(n)
    ]


def shares(batch, ranks):
    pieces = zigzag_pieces(batch.query_lens, batch.num_decodes, ranks)
    return [share_of(batch, pieces, rank) for rank in range(ranks)], pieces


def queries(longest, least):
    return st.lists(st.tuples(st.integers(1, longest), st.integers(0, 50)), min_size=least, max_size=6)


@given(RANKS, queries(4, 0), queries(70, 1))
def test_shares_hold_each_token_once_and_go_back_in_order(ranks, decodes, prompts):
    batch = batch_of(decodes, prompts)
    parts, pieces = shares(batch, ranks)
    order, longest = gathered_order(pieces.rank_of_each_token())
    joined = [token for part in parts for token in (tokens_of(part) + [None] * longest)[:longest]]
    assert [joined[place] for place in order] == tokens_of(batch)
    assert sum(part.num_tokens for part in parts) == batch.num_tokens
    whole = [(part.rows[i], part.query_lens[i], part.draft_lens[i]) for part in parts for i in range(part.num_decodes)]
    assert sorted(whole) == [(row, length, length - 1) for row, (length, _) in enumerate(decodes)]
    assert max(part.num_decodes for part in parts) == -(-len(decodes) // ranks)


@given(RANKS, st.integers(2000, 9000), st.integers(0, 9000))
def test_ranks_do_equal_causal_work(ranks, length, cached):
    work = [
        sum(position + 1 for _, position in tokens_of(part))
        for part in shares(batch_of([], [(length, cached)]), ranks)[0]
    ]
    assert max(work) < 1.02 * np.mean(work)


@given(RANKS, INTERLEAVES, st.integers(0, 300))
def test_each_position_has_one_place(ranks, interleave, length):
    positions = torch.arange(length)
    for rank in range(ranks):
        shard, own = Shard(rank, ranks, interleave), [p for p in range(length) if p // interleave % ranks == rank]
        local = shard.to_local(positions)
        assert local[local >= 0].tolist() == list(range(len(own)))
        assert shard.to_global(local[local >= 0]).tolist() == own
        assert shard.num_local_before(np.array([length])) == len(own)
        assert shard.to_local(torch.tensor([-1, -16])).tolist() == [-1, -1]


def held_by(shard, backend, keys, count):
    """A latent cache of one request's share, NaN elsewhere, for a query of its last `count` tokens."""
    positions = torch.arange(len(keys))
    cache = backend.kv_cache(torch.full((1, 1, len(keys), keys.shape[2]), torch.nan), keys.shape[2], 6)
    backend.write_kv(cache, keys, None, shard.to_local(positions))
    starts, lengths = Lengths(torch.tensor([0, count])), Lengths(shard.num_local_before(torch.tensor([len(keys)])))
    visible = Lengths(shard.num_local_before(positions[-count:] + 1))
    return cache, Sequences(starts, lengths, torch.zeros(1, 1, dtype=torch.int32), positions[-count:], visible)


@given(BACKENDS, RANKS, INTERLEAVES, st.integers(1, 20), st.integers(0, 100), st.sampled_from([None, 1, 7]))
def test_merged_shares_equal_attention_over_all(backend, ranks, interleave, count, cached, top_k):
    query, keys, gains = randn(count, 30, 8), randn(count + cached, 1, 8), randn(count, 30)
    oracle, scoring = ReferenceBackend(None), Scoring(scale=0.4)
    cache, sequences = held_by(Shard(0, 1, 1), oracle, keys, count)
    whole = cache, evolve(sequences, visible=None)
    shards = [Shard(rank, ranks, interleave) for rank in range(ranks)]
    held = [held_by(shard, backend, keys, count) for shard in shards]

    expected, selections = None, [None] * ranks
    if top_k:
        oracle.select_tokens(query, gains, *whole, expected := torch.empty(count, top_k, dtype=torch.int32))
        local, scores = torch.empty(ranks, count, top_k, dtype=torch.int32), torch.empty(ranks, count, top_k)
        for rank, shard in enumerate(shards):
            backend.select_tokens(query, gains, *held[rank], local[rank], scores[rank])
            local[rank] = shard.to_global(local[rank])
        best, _ = best_of(local, scores)
        assert torch.equal(best.sort().values, expected.sort().values)
        selections = [shard.local_selection(best) for shard in shards]

    parts = [backend.paged_attention(query, *own, scoring, selected=s) for own, s in zip(held, selections, strict=True)]
    merged, result = reduce(backend.merge, parts), oracle.paged_attention(query, *whole, scoring, selected=expected)
    torch.testing.assert_close((merged.out, merged.lse), (result.out, result.lse), atol=1e-4, rtol=1e-4)


def test_among_equal_scores_the_earlier_position_wins_on_any_rank():
    positions = torch.tensor([[[4, 6]], [[1, -1]]], dtype=torch.int32)
    assert best_of(positions, torch.tensor([[[0.0, 0.0]], [[0.0, -torch.inf]]]))[0].tolist() == [[1, 4]]
