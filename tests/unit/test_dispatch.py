"""The bookkeeping for experts on several ranks: kernels and portable defaults, against plain Python."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner_backends.cpu import CpuBackend
from runner_backends.reference import ReferenceBackend
from runner_plugins.parallel.eplb.layer import TURNS, busiest_rank_load, slot_table, sources

BACKENDS = [CpuBackend(CpuBackend.Options(threads=1)), ReferenceBackend(None)]
SEEDS = st.integers(0, 1 << 30)


@pytest.mark.parametrize("backend", BACKENDS, ids=["cpu", "reference"])
@given(seed=SEEDS, tokens=st.integers(1, 20), ranks=st.integers(2, 5), size=st.integers(1, 40))
def test_a_token_goes_once_to_each_rank_of_its_experts_and_comes_back_summed(backend, seed, tokens, ranks, size):
    torch.manual_seed(seed)
    x, weights = torch.randn(tokens, size), torch.rand(tokens, 3)
    ids, destinations = torch.randint(-1, 9, (tokens, 3)), torch.randint(-1, ranks, (9,))
    (rows, their_weights, their_ids), counts, places = backend.pack_tokens(x, weights, ids, destinations, ranks)
    copies = torch.zeros(tokens, 1)
    for rank in range(ranks):
        kept = [[i if i >= 0 and destinations[i] == rank else -1 for i in row] for row in ids.tolist()]
        sent = [token for token, row in enumerate(kept) if max(row) >= 0]
        assert (counts[rank], their_ids[rank, : len(sent)].tolist()) == (len(sent), [kept[token] for token in sent])
        assert torch.equal(rows[rank, : len(sent)], x[sent])
        assert torch.equal(their_weights[rank, : len(sent)], weights[sent])
        rows[rank, len(sent) :] = torch.nan
        copies[sent] += 1
    torch.testing.assert_close(backend.sum_returned(rows, places), copies * x)


@pytest.mark.parametrize("backend", BACKENDS, ids=["cpu", "reference"])
def test_real_tokens_take_turns_at_an_experts_copies(backend):
    table = torch.from_numpy(slot_table(np.array([0, 1, 1, 2, 1, 0]), first_turn=1))
    ids, load = torch.tensor([[0, 1]] * 8), torch.zeros(6, dtype=torch.int32)
    slots = backend.map_experts(backend.drop_padding(ids, torch.tensor([14]), first=8), table)
    backend.count_choices(load, slots)
    assert slots.tolist() == [[5, 2], [0, 4], [5, 1], [0, 2], [5, 4], [0, 1], [-1, -1], [-1, -1]]
    assert load.tolist() == [3, 2, 2, 0, 2, 3]


@given(seed=SEEDS, ranks=st.integers(2, 4), spare=st.integers(0, 3))
def test_a_move_reads_the_right_expert_from_as_near_as_it_can(seed, ranks, spare):
    rng, slots = np.random.default_rng(seed), 3 * ranks
    experts = slots - spare
    old, new = (rng.permutation([*range(experts), *rng.integers(experts, size=spare)]) for _ in range(2))
    origins = sources(old, new, ranks)
    assert old[origins].tolist() == new.tolist()
    for slot, origin in enumerate(origins):
        assert (origin // 3 == slot // 3) == (new[slot] in old.reshape(ranks, 3)[slot // 3])
    load, table = rng.integers(100, size=experts), slot_table(new, first_turn=seed % 7)
    by_rank = np.bincount(table[:-1].flatten() // 3, load.repeat(TURNS)) / TURNS
    assert busiest_rank_load(load, new, ranks) == pytest.approx(by_rank.max())
