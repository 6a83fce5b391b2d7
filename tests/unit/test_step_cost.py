"""A decode step does the same work however long a request is, or may become. Work is counted, not timed."""

import cProfile
import pstats
import re
import tracemalloc
from itertools import count

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from runner_core import registry
from runner_core.conformance.cases import Case, Request
from runner_core.conformance.rig import Rig, Subject
from runner_core.profile.schema import Profile
from runner_core.sampling.options import SamplingOptions
from runner_core.schedule import NewRequest, Progress, Schedule
from runner_graph.interception import HOST_READS
from runner_strategies import Group

SHORT, LONG = 300, 40_000
OPTIONS = {
    "greedy": SamplingOptions(),
    "greedy, with logprobs": SamplingOptions(logprobs=0),
    "sampled, with rules": SamplingOptions(
        temperature=0.8, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1, bad_words=[[1, 2]], logprobs=2
    ),
}
MOST_CALLS = 80  # of Python functions and built-in ones
ARRAYS = re.compile("numpy|torch")
SLACK = 2000  # bytes: Python keeps some freed objects for reuse, and not others


class WrittenBytes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        written = arguments[-1] if operation is torch.ops.aten.scatter_.src else result
        if isinstance(written, torch.Tensor) and not operation.is_view:
            self.total += written.nbytes
        return result


def decoding(family, sampling, max_len, generated):
    """A rig with one request that has decoded a token, a function that decodes another, and the request's blocks."""
    case = Case(family, (Request(1, 1),), graphs="full_decode_only")
    rig = Rig(Subject("cpu", registry.load("cpu"), Profile(backend="cpu")), case, Group(), max_len)
    for pages in rig.pages.values():
        pages.zero_()
    blocks = list(range(1, generated // rig.block_size + 4))
    request = NewRequest("r", [3] * (generated + 1), 1, generated, [blocks], sampling)
    positions = count(generated + 1)

    def step(**news):
        news = news or {"continuing": Progress(["r"], [next(positions)], [None])}
        rig.runner.execute(Schedule(tokens={"r": 1}, **news))
        rig.runner.sample().tokens()

    step(added=[request])
    step()
    return rig, step, blocks


def work_of_a_step(family, sampling, max_len, generated):
    """Calls, bytes that torch writes, and bytes that Python and NumPy hold at once; then the block table's bytes."""
    rig, step, blocks = decoding(family, sampling, max_len, generated)
    with cProfile.Profile() as profile:
        step()
    with WrittenBytes() as written:
        step()
    tracemalloc.start()
    step()
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rig.runner.stats()["graph_replays"] == 4
    return pstats.Stats(profile).total_calls, written.total, held, 4 * len(blocks)


@pytest.mark.parametrize("family", ["gqa", "mla"])
@pytest.mark.parametrize("sampling", OPTIONS.values(), ids=OPTIONS)
@torch.inference_mode()
def test_only_the_block_table_grows(family, sampling):
    calls, written, held, _ = work_of_a_step(family, sampling, max_len=SHORT, generated=20)

    roomy_calls, roomy_written, roomy_held, _ = work_of_a_step(family, sampling, max_len=LONG, generated=20)
    assert (roomy_calls, roomy_written) == (calls, written)
    assert roomy_held < held + SLACK

    late_calls, late_written, late_held, table = work_of_a_step(family, sampling, max_len=LONG, generated=LONG - 100)
    assert late_calls == calls
    assert late_written < written + 2 * table  # the graph has a second row, of padding
    assert late_held < held + 2 * table + SLACK


class TorchCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.__name__)
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("family", ["gqa", "mla"])
@pytest.mark.parametrize("sampling", [SamplingOptions(), SamplingOptions(temperature=0.8, top_p=0.9)])
@torch.inference_mode()
def test_a_plain_step_calls_no_torch_and_little_else(family, sampling):
    """Just after a pass, each distinct function of NumPy or torch costs as much as 20 lines of Python."""
    _, step, _ = decoding(family, sampling, max_len=SHORT, generated=20)
    with cProfile.Profile() as profile:
        step()
    with TorchCalls() as calls:
        step()
    stats = pstats.Stats(profile)
    of_arrays = {
        name.split("'")[1] if "'" in name else name for file, _, name in stats.stats if ARRAYS.search(file + name)
    }
    assert calls.names == []
    assert of_arrays == {"tolist"}
    assert stats.total_calls <= MOST_CALLS


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += function in HOST_READS or function in (torch.Tensor.__int__, torch.Tensor.__float__)
        return function(*arguments, **(keywords or {}))


@pytest.mark.parametrize("sampling", OPTIONS.values(), ids=OPTIONS)
@torch.inference_mode()
def test_a_step_waits_for_nothing_until_its_result_is_read(sampling):
    class AsAnAccelerator(registry.load("cpu")):
        shares_host_memory = reads_on_host = False

        def download(self, tensor):
            return lambda: waits.append(tensor) or tensor

    waits, case = [], Case("gqa", (Request(1, 1),), graphs="full_decode_only")
    rig = Rig(Subject("cpu", AsAnAccelerator, Profile(backend="cpu")), case, Group())
    rig.runner.execute(Schedule(tokens={"r": 3}, added=[NewRequest("r", [3] * 3, 3, 0, [[1, 2]], sampling)]))
    rig.runner.sample()
    with HostReads() as reads:
        rig.runner.execute(Schedule(tokens={"r": 1}, continuing=Progress(["r"], [3], [None])))
        result = rig.runner.sample()
    assert (reads.count, waits) == (0, [])
    assert result.failures() == {}
    assert waits
