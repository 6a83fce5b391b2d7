"""The cpu backend's recurrent kernels against the reference backend, for each instruction set that the machine has."""

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_backends.cpu import library
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.reference import ReferenceBackend
from support.operands import randn
from support.recurrences import KINDS, OPERATIONS, Case, assert_same, cases, norm_arguments

REFERENCE = ReferenceBackend(None)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(scope="module", params=library.usable_instructions())
def cpu(request):
    backend = CpuBackend(CpuOptions(instructions=request.param, threads=3 if request.param == "portable" else 1))
    yield backend
    assert not backend.portable_operations


def check(cpu, case, longest_stepwise):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "longest_stepwise", longest_stepwise)
        assert_same(case, case.run(cpu), case.run(REFERENCE))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("examples", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_any_lengths_layouts_sources_and_targets_in_either_form(cpu, kind, examples):
    @settings(max_examples=examples)
    @given(cases(kind), st.sampled_from([0, 24, 1000]))
    def run(case, longest_stepwise):
        check(cpu, case, longest_stepwise)

    run()


@pytest.mark.parametrize("longest_stepwise", [0, 1000])
@pytest.mark.parametrize(
    "case",
    [
        Case("conv", (1, 3), (40,), key_heads=3, group=3, value_size=128, dense_time=True),
        Case("delta", (1, 3), (70,), key_heads=1, key_size=128, value_size=128, decay=0.01, snapshots=1),
        Case("kimi", (1, 3), (70,), key_heads=2, group=1, key_size=128, value_size=128, decay=60),
        Case("mamba", (1, 3), (70,), key_heads=1, group=5, key_size=256, value_size=80, decay=0.01),
    ],
    ids=lambda case: case.kind,
)
def test_the_heads_of_real_models(cpu, case, longest_stepwise):
    check(cpu, attrs.evolve(case, dtype=torch.bfloat16, padding=3), longest_stepwise)


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_has_no_callback_and_reads_each_step_from_its_tensors(kind):
    """The replay has other lengths, blocks and forms than the capture. Three threads give the bits that one does."""
    cpu = CpuBackend(CpuOptions(threads=3))
    case = Case(kind, (1, 3), (70,), form="graph", padding=2)
    arguments, pages = case.arguments()
    slots = arguments[-1]
    inputs = slots.query_starts.device, slots.sources, slots.targets
    real = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.fill_(0)
    with cpu.graph_pool().record() as graph:
        result = getattr(cpu, OPERATIONS[kind])(*arguments)
    for tensor, values in zip(inputs, real, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert graph.callbacks == 0
    alone = case.run(CpuBackend(CpuOptions(threads=1)))
    torch.testing.assert_close((result, pages), alone, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_in_one_request_reaches_no_other(cpu, kind):
    case = Case(kind, (), (40, 3, 35), value_size=5, key_size=5)
    arguments, _ = case.arguments()
    for operand in arguments:
        if isinstance(operand, torch.Tensor) and len(operand) == case.tokens:
            operand[:40] = torch.nan
    result = getattr(cpu, OPERATIONS[kind])(*arguments)
    assert result[:40].isnan().all()
    assert torch.equal(result[40:], case.run(cpu)[0][40:])


def test_the_thread_keeps_its_subnormal_numbers(cpu):
    Case("delta", (1,)).run(cpu)
    assert torch.tensor(1e-30) * 1e-10 > 0


@settings(max_examples=12)
@given(st.integers(1, 5), st.sampled_from([1, 7, 128]), DTYPES, st.booleans(), st.booleans(), st.booleans())
def test_gated_norm(cpu, groups, size, dtype, shared, sigmoid, gate_first):
    arguments = norm_arguments(3, groups, size, dtype, shared, sigmoid=sigmoid, gate_first=gate_first)
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    expected = REFERENCE.gated_normalize(*arguments)
    torch.testing.assert_close(cpu.gated_normalize(*arguments), expected, rtol=tolerance, atol=1e-5)


@settings(max_examples=12)
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(0, 99), st.integers(1, 60)), min_size=1, max_size=5), DTYPES)
def test_taking_columns(cpu, tokens, runs, dtype):
    x = randn(tokens, 103, dtype=dtype)[:, :100]
    columns = torch.cat([torch.arange(first, min(first + length, 100)) for first, length in runs]).int()
    assert torch.equal(cpu.take_columns(x, columns), x[:, columns])
