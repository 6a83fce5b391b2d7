"""Host graphs: what is recorded, what is frozen, and what stops a capture."""

import functools

import pytest
import torch

from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.cuda import CudaBackend
from runner_backends.reference import ReferenceBackend
from runner_graph import Graph, between_pieces
from runner_graph.arena import Arena
from runner_strategies import ModelInputs, ModelOutput, Refusal, Weight
from support.operands import randn

BACKEND = CpuBackend(CpuOptions())
WEIGHT = BACKEND.pack(Weight(randn(1, 8, 8)))


@pytest.fixture(autouse=True)
def as_in_the_worker():
    with torch.inference_mode():
        yield


def inputs(seed, *metadata):
    return ModelInputs(torch.arange(4), torch.arange(4), randn(4, 8, seed=seed), metadata)


def capture(function, *metadata, backend=BACKEND, **options):
    def forward(step):
        return ModelOutput(result := function(step.hidden), result)

    return Graph(forward, inputs(0, *metadata), backend.graph_pool(), **options)


def replay(graph, seed, *metadata):
    graph.copy_inputs(inputs(seed, *metadata))
    return graph.replay().hidden


def assorted_torch(x):
    y = BACKEND.linear(x, WEIGHT)
    y[:, :2] *= torch.tensor([2.0, 3.0])
    values, _ = y.T.reshape(4, 8).to(torch.float64).topk(4)
    padded = torch.cat([values.float(), torch.zeros(4, 2), x.new_ones(4, 2)], dim=1)
    return BACKEND.linear(torch.where(padded > 0, padded, x), WEIGHT) + torch.arange(8)


def test_plain_torch_between_kernels_replays_as_counted_callbacks():
    graph = capture(assorted_torch)
    for seed in (1, 2):
        torch.testing.assert_close(replay(graph, seed), assorted_torch(inputs(seed).hidden))
    assert graph.callbacks > 5


def test_native_kernels_alone_need_no_callback_and_no_python():
    calls = []
    graph = capture(lambda x: calls.append(1) or BACKEND.linear(BACKEND.linear(x, WEIGHT), WEIGHT))
    torch.testing.assert_close(replay(graph, 1), BACKEND.linear(BACKEND.linear(inputs(1).hidden, WEIGHT), WEIGHT))
    assert (graph.callbacks, calls) == (0, [1])


def test_capture_does_no_work():
    counter = torch.zeros(1)
    graph = capture(lambda x: x + counter.add_(1))
    assert counter == 0
    replay(graph, 1)
    assert counter == 1


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x * x.sum().item(), "item"),
        (lambda x: x * float(x[0, 0]), "_local_scalar_dense"),
        (lambda x: x if x.sum() > 0 else -x, "__bool__"),
        (lambda x: x * len(x.tolist()), "tolist"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "numpy"),
        (lambda x: x[x > 0], "index"),
        (lambda x: x.nonzero(), "nonzero"),
    ],
)
def test_a_host_read_stops_capture_by_name(function, named):
    with pytest.raises(Refusal, match=f"graph capture stopped at .*{named}"):
        capture(function)
    assert BACKEND.linear(torch.zeros(1, 8), WEIGHT).tolist() == [[0] * 8]  # nothing is still recording


def test_a_changed_by_value_input_is_refused_rather_than_replayed_stale():
    with pytest.raises(Refusal, match="captured with metadata = 3 and cannot replay it as 4"):
        replay(capture(lambda x: x + 1, 3), 1, 4)


def test_a_piecewise_graph_calls_the_cut_out_function_on_every_replay():
    factor = [0.0]

    def function(x):
        out = torch.empty_like(x)
        between_pieces(lambda x, out: out.copy_(x * factor[0] * x[0, 0].item()), x + 1, out)
        return out - 1

    graph = capture(function, piecewise=True)
    factor[0] = 5.0
    torch.testing.assert_close(replay(graph, 1), function(inputs(1).hidden))


@pytest.mark.parametrize(
    "backend", [BACKEND, ReferenceBackend(None), CudaBackend(None)], ids=lambda b: type(b).__name__
)
@pytest.mark.parametrize("kept", [lambda gain: gain.float(), lambda gain: (gain * 2).float()[None].chunk(1)[0]])
def test_a_tensor_first_made_in_a_capture_serves_only_that_graph(backend, kept):
    gain = randn(8, dtype=torch.float16)
    lazily = functools.cache(lambda: kept(gain))
    graph = capture(lambda x: x * lazily(), backend=backend)
    torch.testing.assert_close(replay(graph, 1), inputs(1).hidden * kept(gain))
    message = r"first made inside a graph's capture, by `float`, and is now used outside that graph"
    with pytest.raises(Refusal, match=message):
        torch.ones(8) * lazily()
    with pytest.raises(Refusal, match=message):
        lazily().data_ptr()  # as a native launch would ask
    with pytest.raises(Refusal, match=message):
        capture(lambda x: torch.mul(x, other=lazily()), backend=backend)


def test_a_capture_may_keep_views_of_older_tensors():
    gain, kept = randn(8), []
    capture(lambda x: kept.extend([gain[2:], gain.float(), gain.mul_(1)]) or x + 1)
    assert [tensor[-1] for tensor in kept] == [gain[-1]] * 3


def test_the_arena_reuses_a_block_only_when_its_last_view_is_gone():
    arena, like = Arena(), torch.empty(1000)
    first = arena.empty_like(like)
    address, view, weak = first.data_ptr(), first[10:], arena.weak(first)
    del first
    assert arena.empty_like(like).data_ptr() != address
    del view
    assert arena.empty_like(like).data_ptr() == address == weak.data_ptr()
