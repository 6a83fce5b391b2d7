"""The collectives, in processes without an engine. torch's own arithmetic is the oracle."""

import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from attrs import evolve

from runner_backends.cpu import CpuBackend, shared_memory
from runner_graph import (
    all_gather,
    all_reduce,
    all_to_all,
    recording,
    reduce_scatter,
    start_all_gather,
    start_all_to_all_rows,
)
from runner_strategies import Group, Refusal
from support.marks import slow
from support.ranks import apart


def on_ranks(size, function, threads=1, timeout=60, **options):
    """Each rank's result of `function(backend, group)`, or its traceback. A rank that is killed gives None."""

    def child(rank, pipe):
        try:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
            backend = CpuBackend(CpuBackend.Options(threads=threads, **options))
            group = Group(rank, size, dist.group.WORLD, dist.group.WORLD)
            group = evolve(group, transport=backend.connect(group, timeout))
            with torch.inference_mode():
                pipe.send(function(backend, group))
        except Exception:
            pipe.send(traceback.format_exc())
        time.sleep(60)  # `apart` ends it

    with tempfile.TemporaryDirectory() as folder:
        readers = []
        for rank in range(size):
            reader, writer = multiprocessing.Pipe(duplex=False)
            multiprocessing.get_context("fork").Process(target=child, args=(rank, writer)).start()
            writer.close()
            readers.append(reader)
        return [_answer(reader) for reader in readers]


def _answer(reader):
    try:
        return reader.recv()
    except EOFError:
        return None


def every_collective(x, counts, group):
    """`x` is [ranks, rows, width]. Several are under way at once, and are waited for in another order."""
    gathering = start_all_gather([x[0], counts], group)
    ragged = start_all_to_all_rows([x, x + 1], counts, group)
    results = [all_gather(x, group), all_reduce(x.clone(), group), reduce_scatter(x, group), all_to_all(x, group)]
    rows, arrived = ragged.wait()
    return [*results, *gathering.wait(), arrived, *rows]


def assert_right(results, xs, counts, rank):
    *dense, first, second = results
    expected = xs, xs.sum(0), xs[:, rank].sum(0), xs[:, rank], xs[:, 0], counts, counts[:, rank]
    for ours, theirs in zip(dense, expected, strict=True):
        assert torch.equal(ours, theirs.to(ours.dtype))
    for sender, count in enumerate(counts[:, rank]):
        assert torch.equal(first[sender, :count], xs[sender, rank, :count])
        assert torch.equal(second[sender, :count], xs[sender, rank, :count] + 1)


def random_rounds(backend, group):
    """Small integers make every sum exact. The last shape needs more messages than a mailbox has slots."""
    rng, ranks = random.Random(0), group.size
    shapes = [(rng.randint(1, 40), rng.randint(1, 300)) for _ in range(6)] + [(1, 1), (9 << 10, 130)]
    for (rows, width), dtype in zip(
        shapes, [torch.bfloat16, torch.float16, torch.int32, torch.float32] * 2, strict=True
    ):
        torch.manual_seed(rows)
        xs, counts = (
            torch.randint(-4, 5, (3, ranks, ranks, rows, width)).to(dtype),
            torch.randint(rows + 1, (3, ranks, ranks)),
        )
        x, own_counts = xs[0, group.rank].clone(), counts[0, group.rank].clone()
        assert_right(every_collective(x, own_counts, group), xs[0], counts[0], group.rank)
        with backend.graph_pool().record() as graph:
            results = every_collective(x, own_counts, group)
        for turn in (1, 2):
            x.copy_(xs[turn, group.rank]), own_counts.copy_(counts[turn, group.rank])
            graph.replay()
            assert_right(results, xs[turn], counts[turn], group.rank)
    return group.transport is not None


@pytest.mark.parametrize(("ranks", "threads", "shared"), [(3, 1, True), slow(2, 2, True), (2, 1, False)])
@apart
def test_collectives_eagerly_and_in_graphs(ranks, threads, shared):
    assert on_ranks(ranks, random_rounds, threads, shared_memory=shared) == [shared] * ranks


@apart
def test_they_are_native_nodes_and_count_their_bytes():
    def record(backend, group):
        x, counts = torch.ones(2, 5, 3), torch.tensor([2, 2])
        with backend.graph_pool().record() as graph:
            all_gather(x, group), all_reduce(x, group), reduce_scatter(x, group), all_to_all(x, group)
            start_all_to_all_rows([x], counts, group).wait()
        before = group.transport.bytes_sent
        graph.replay()
        return graph.callbacks, before, group.transport.bytes_sent

    assert on_ranks(2, record) == [(0, 0, 120 + 120 + 60 + 60 + 8 + 24)] * 2


@apart
def test_work_between_start_and_wait_does_not_wait_for_the_peer():
    """The second rank starts only once the first has got past its own start."""

    def overlap(backend, group):
        if group.rank == 1:
            dist.barrier()
        arriving = start_all_gather([torch.tensor([group.rank])], group)
        if group.rank == 0:
            dist.barrier()
        return arriving.wait()[0].tolist()

    assert on_ranks(2, overlap, timeout=10) == [[[0], [1]]] * 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda group: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 of a group has ended"),
        (lambda group: None, "Timed out in a collective, while waiting for rank 1"),
        (lambda group: all_reduce(torch.ones(5), group), "Rank 1 of a group is in a collective of another size"),
    ],
    ids=["dies", "is silent", "disagrees"],
)
@apart
def test_a_peers_fault_stops_a_graph_and_leaves_no_file(fault, message):
    def run(backend, group):
        x, after = torch.ones(4), torch.zeros(1, dtype=torch.int32)
        with backend.graph_pool().record() as graph:
            all_reduce(x, group)
            backend.count_choices(after, first_expert)
        files.extend(os.listdir("/dev/shm"))
        try:
            return fault(group) if group.rank else graph.replay()
        except RuntimeError as error:
            return str(error), after.item(), [name for name in files if "runner" in name]

    files, first_expert = [], torch.zeros(1, 1, dtype=torch.int64)
    text, later_launches, left = on_ranks(2, run, timeout=1)[0]
    assert (message in text, later_launches, left) == (True, 0, [])


@apart
def test_ranks_that_cannot_all_open_the_memory_use_gloo(monkeypatch):
    """As on another machine, the path leads to some other file."""
    create = shared_memory._create
    monkeypatch.setattr(shared_memory, "_create", lambda size: (create(size)[0], "/proc/self/fd/0", "runner-core-1"))
    results = on_ranks(2, lambda _, group: (group.transport, all_reduce(torch.ones(1), group).item()))
    assert results == [(None, 2.0)] * 2


@apart
def test_a_refused_capture_leaves_the_ranks_in_step():
    def run(backend, group):
        x = torch.ones(3)
        with pytest.raises(Refusal), backend.graph_pool().record():
            start_all_gather([x], group), x.tolist()
        return all_reduce(x, group).tolist()

    assert on_ranks(2, run, timeout=5) == [[2, 2, 2]] * 2


@apart
def test_a_graph_at_the_address_of_a_refused_one_leaves_the_ranks_in_step():
    def run(backend, group):
        x, pool = torch.ones(3), backend.graph_pool()
        for attempts_left in reversed(range(1000)):  # Python reuses a freed address only now and then
            with suppress(Refusal), pool.record():
                address = id(recording())
                start_all_gather([x], group), x.tolist()
            with pool.record() as graph:
                if id(graph) == address or not attempts_left:
                    total = all_reduce(x, group)
                    break
        graph.replay()
        return total.tolist()

    assert on_ranks(2, run, timeout=5) == [[2, 2, 2]] * 2
