"""Inputs that are gathered in place equal those gathered anew, and only plugins that agree are given them."""

import sys

import numpy as np
import pytest
import torch
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from runner_core import registry
from runner_core.block_table import BlockTable
from runner_core.conformance.cases import Case, Request
from runner_core.conformance.rig import Rig, Subject
from runner_core.gather import GatheredInputs
from runner_core.input_buffers import InputBuffers
from runner_core.lockstep import PassSize
from runner_core.profile.schema import Profile
from runner_core.sampling.options import SamplingOptions
from runner_core.schedule import NewRequest, Progress, Schedule
from runner_core.state import RequestState
from runner_graph import Shape
from runner_graph.buffers import leaves
from runner_plugins.attention.gqa import GQA
from runner_strategies import EngineTraits, Group, Lengths, ModelTraits, hookimpl

BLOCK_SIZES, MAX_LEN, SHAPE = (4, 16), 80, Shape(16, 4)
QUERIES = st.lists(st.tuples(st.integers(0, MAX_LEN - 5), st.integers(0, 4)), max_size=SHAPE.requests)


def values(gathered):
    tree = gathered.token_ids, gathered.positions, *map(gathered.sequences, range(len(BLOCK_SIZES)))
    found = {}
    for path, leaf in leaves(tree):
        if isinstance(leaf, Lengths):
            found[path, "host"], leaf = (leaf.known.tolist(), leaf.longest_run), leaf.device
        found[path] = (leaf.dtype, leaf.tolist()) if isinstance(leaf, torch.Tensor) else leaf
    return found


def state_and_buffers():
    kind = registry.load("cpu")
    model = ModelTraits(name="", architecture="", dtype=torch.float32, vocab_size=1000, hidden_size=1)
    engine = EngineTraits(model=model, max_requests=6, max_tokens=64, max_model_len=MAX_LEN, block_size=16)
    state = RequestState(engine, kind(kind.Options()), overlapped=False)
    state.tables = [BlockTable(size, len(state.tokens)) for size in BLOCK_SIZES]
    return state, InputBuffers(state, SHAPE, range(len(BLOCK_SIZES)), max_query_len=4)


@given(st.lists(st.tuples(QUERIES, st.integers(0, 1)), min_size=1, max_size=4))
def test_the_buffers_hold_what_a_new_gather_gives(steps):
    (state, buffers), random = state_and_buffers(), np.random.default_rng(0)
    for queries, shift in steps:
        for name in list(state.rows):
            state.remove(name)
        for name, (first, count) in enumerate(queries):
            blocks = [random.integers(99, size=(first + count) // size + 1).tolist() for size in BLOCK_SIZES]
            tokens = random.integers(1000, size=first + count + 1).tolist()
            state.add(NewRequest(str(name), tokens, 1, first, blocks, SamplingOptions()))
        batch = state.batch(Schedule(tokens={str(name): count for name, (_, count) in enumerate(queries)}))
        batch, longest = evolve(batch, token_shift=shift), max(PassSize.of(batch).longest, 1)
        assert values(buffers.gather(batch, longest)) == values(GatheredInputs(state, batch, SHAPE, longest, 4))


@given(st.lists(st.integers(0, MAX_LEN - 21), min_size=1, max_size=SHAPE.requests))
def test_advancing_them_gives_what_a_new_gather_gives(firsts):
    (state, buffers), random = state_and_buffers(), np.random.default_rng(0)
    for name, first in enumerate(firsts):
        blocks = [random.integers(99, size=MAX_LEN // size).tolist() for size in BLOCK_SIZES]
        state.add(
            NewRequest(str(name), random.integers(1000, size=MAX_LEN).tolist(), 1, first, blocks, SamplingOptions())
        )
    batch = state.batch(Schedule(tokens=dict.fromkeys(state.rows, 1)))
    values(buffers.gather(batch, PassSize.of(batch).longest))
    for _ in range(20):
        batch = batch.advanced(1)
        buffers.advance(batch.positions_bound.tolist())
        new = GatheredInputs(state, batch, SHAPE, PassSize.of(batch).longest, 4)
        assert torch.equal(buffers.token_ids, new.token_ids)
        assert torch.equal(buffers.positions, new.positions)
        for group, size in enumerate(BLOCK_SIZES):
            held, wanted = buffers._groups[group].whole, new.sequences(group)
            assert torch.equal(held.slots, wanted.slots)
            assert held.kv_lens.known.tolist() == held.kv_lens.device.tolist() == wanted.kv_lens.device.tolist()
            for request, used in enumerate(batch.positions_bound // size + 1):
                assert torch.equal(held.block_table[request, :used], wanted.block_table[request, :used])


class Keeps(GQA):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kept = []

    @hookimpl
    def build_metadata(self, sequences):
        self.kept.append(sequences.kv_lens.device)
        return sequences


@pytest.mark.parametrize(("borrows", "lengths"), [(False, [4, 5, 6]), (True, [6, 6, 6])])
@torch.inference_mode()
def test_a_plugin_may_keep_its_inputs_unless_its_own_package_borrows_them(borrows, lengths, monkeypatch):
    if borrows:
        monkeypatch.setattr(sys.modules[__name__.partition(".")[0]], "BORROWS_INPUTS", True, raising=False)
    case = Case("gqa", (Request(1, 1),), graphs="full_decode_only")
    rig = Rig(Subject("keeps", Keeps, Profile(backend="cpu")), case, Group())
    rig.runner.execute(Schedule(tokens={"r": 3}, added=[NewRequest("r", [3] * 3, 3, 0, [[1, 2]], SamplingOptions())]))
    for position in (3, 4, 5):
        rig.runner.sample()
        rig.runner.execute(Schedule(tokens={"r": 1}, continuing=Progress(["r"], [position], [None])))
    assert [int(kv_lens[0]) for kv_lens in rig.selection.plugins["keeps"].kept[-3:]] == lengths
