"""The cpu backend's kernels for plain torch, against torch: recorded in a graph, and run at once."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from runner_backends.cpu import library
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.cpu.plain_torch import FLOATS, OPERATORS
from runner_graph import HostGraphPool, call_on_host
from support.marks import slow

SPECIAL = [0.0, float("inf"), float("-inf"), float("nan"), 1e-39, 1e-4, -100.0, 100.0, 54321.0]
NUMBERS = [2, 0.22, -1e-5, 1 / 6, 12.0]


*OLDER, FASTEST = library.usable_instructions()


@pytest.fixture(scope="module", params=[FASTEST, *OLDER[:1], *map(slow, OLDER[1:])])
def cpu(request):
    return CpuBackend(CpuOptions(threads=2 if request.param == FASTEST else 1, instructions=request.param))


@pytest.fixture(autouse=True)
def as_in_the_worker():
    with torch.inference_mode():
        yield


class Cases:
    """Random operands. One seed gives the same ones again, in new memory."""

    def __init__(self, seed, special):
        self.random, self.special = random.Random(seed), special
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = FLOATS[seed % 3]
        pick = self.random.choice
        outer = [pick([1, 2, 3, 3, 5, 0] if seed % 5 == 4 else [1, 2, 3]) for _ in range(pick([0, 1, 1, 2, 3]))]
        self.shape = [*outer, pick([1, 7, 16, 33, 300, 2048, 4100])]

    def tensor(self, shape=None, dtype=None):
        """Its dimensions lie in memory in any order, with gaps."""
        shape, pick = self.shape if shape is None else shape, self.random.choice
        order = pick([list(range(len(shape))), self.random.sample(range(len(shape)), len(shape))])
        cuts = [(pick([0, 0, 1]), pick([1, 1, 1, 2])) for _ in shape]
        sizes = [start + step * size for (start, step), size in zip(cuts, shape, strict=True)]
        values = torch.randn([sizes[dim] for dim in order], generator=self.generator) * 3
        if self.special and (dtype or self.dtype).is_floating_point and values.numel():
            places = torch.randint(values.numel(), [len(SPECIAL)], generator=self.generator)
            values.view(-1)[places] = torch.tensor(SPECIAL)
        whole = values.to(dtype or self.dtype).permute([order.index(dim) for dim in range(len(shape))])
        return whole[tuple(slice(start, None, step) for start, step in cuts)]

    def broadcast(self, dtype=None):
        shape = self.shape[self.random.randrange(len(self.shape)) :]
        return self.tensor([self.random.choice([size, size, 1]) for size in shape], dtype)

    def indices(self, least, end, dims):
        shape = [self.random.choice([0, 1, 3, 4, 9]) for _ in range(dims)]
        dtype = self.random.choice([torch.int32, torch.int64])
        return self.tensor(shape, dtype).random_(least, end, generator=self.generator)

    def number(self):
        return self.random.choice(NUMBERS)


def unary(*functions):
    return [lambda c, function=function: partial(function, c.tensor()) for function in functions]


def binary(function):
    """With a tensor that broadcasts, one of another type, one number in a tensor, itself, and a number."""
    others = Cases.broadcast, lambda c: c.broadcast(torch.float32), lambda c: c.tensor([]), None, Cases.number

    def case(other, c):
        x = c.tensor()
        return partial(function, x, other(c) if other else x)

    return [partial(case, other) for other in others]


def joined(function, c):
    dim = c.random.randrange(len(c.shape))
    parts = [c.tensor(), c.tensor(dtype=c.random.choice([c.dtype, torch.float32]))]
    if function is torch.cat:
        parts += [c.tensor().narrow(dim, 0, c.shape[dim] // 2), c.tensor().narrow(dim, 0, 0)]
    return partial(function, parts, c.random.choice([dim, dim - len(c.shape)]))


def methods(*names):
    return [getattr(torch.Tensor, name) for name in names]


T = torch.Tensor
EXACT = {
    **{name: binary(getattr(T, name)) for name in ("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_")},
    "rsub": binary(torch.rsub),
    "a float32 factor": [lambda c: partial(torch.mul, c.tensor(), c.tensor([], torch.float32))],
    "integers times floats": [lambda c: partial(torch.mul, c.tensor(dtype=torch.int64), c.broadcast(torch.float32))],
    "extremes": [*binary(torch.maximum)[:4], *binary(torch.minimum)[:4]],
    "signs": unary(*methods("neg", "neg_", "abs", "abs_", "relu", "relu_")),
    "floor": unary(*methods("floor", "floor_")),
    "a quotient of integers": [lambda c: partial(torch.div, c.tensor(dtype=torch.int64), 7)],
    "pad": unary(partial(functional.pad, pad=(0, 5)), partial(functional.pad, pad=(3, 1), value=0.22)),
    "square": unary(T.square, lambda x: x.pow_(2)),
    "clamp": unary(
        *(partial(clamp, min=-0.3, max=1.1) for clamp in methods("clamp", "clamp_")),
        *(partial(clamp, min=0.1) for clamp in methods("clamp", "clamp_min", "clamp_min_")),
        partial(T.clamp, max=0.1),
    ),
    "convert": [
        lambda c, source=source: partial(c.tensor(dtype=source).to, c.random.choice(FLOATS), copy=True)
        for source in (*FLOATS, torch.int32, torch.int64)
    ],
    "clone": [
        lambda c, dtype=dtype: partial(c.tensor(dtype=dtype).clone, memory_format=torch.contiguous_format)
        for dtype in (None, torch.bool, torch.int16, torch.int64, torch.float64)
    ],
    "copy_": binary(T.copy_)[:4],
    "fill": [
        *binary(T.fill_)[2::2],
        *unary(T.zero_, torch.zeros_like, torch.ones_like, partial(torch.full_like, fill_value=0.22)),
        *unary(lambda x: x.new_zeros(x.shape), lambda x: x.new_ones(x.shape), lambda x: torch.full(x.shape, 0.22)),
        *unary(lambda x: torch.zeros(x.shape, dtype=x.dtype), lambda x: torch.ones(x.shape)),
    ],
    "join": [partial(joined, torch.cat), partial(joined, torch.stack)],
    "look up": [
        lambda c: partial(functional.embedding, c.indices(0, 9, 2), c.tensor([9, c.shape[-1]])),
        lambda c: partial(torch.index_select, c.tensor([9, c.shape[-1]]), 0, c.indices(0, 9, 1)),
        lambda c: partial(T.__getitem__, c.tensor([9, c.shape[-1]], torch.int64), c.indices(-9, 9, 2)),
    ],
}
FUNCTIONS = "sqrt", "rsqrt", "exp", "tanh", "sigmoid", "cos", "sin", "reciprocal", "log", "log1p"
CLOSE = {
    **{name: unary(*methods(name, f"{name}_")) for name in FUNCTIONS},
    "pow": unary(*(partial(torch.pow, exponent=exponent) for exponent in (3, 0.5, -0.5))),
    "silu": unary(functional.silu, partial(functional.silu, inplace=True)),
    "softplus": unary(functional.softplus),
    "gelu": unary(functional.gelu, partial(functional.gelu, approximate="tanh"), torch.ops.aten.gelu_),
    "sum": unary(lambda x: x.sum(-1), lambda x: x.sum(x.dim() - 1, keepdim=True, dtype=torch.float32)),
    "mean": unary(lambda x: x.mean(-1), lambda x: x.mean(-1, keepdim=True)),
}
# Torch's own results at infinity differ between its vector and scalar code, or a sum would only ever be NaN.
FINITE_ONLY = "silu", "gelu", "sum", "mean", "pow"


def replayed(cpu, call, callbacks=0):
    with cpu.graph_pool().record() as graph:
        result = call()
    graph.replay()
    assert graph.callbacks == callbacks
    return result


def memory_of(call):
    """All the memory that the operands lie in, gaps included."""
    tensors = [x for x in (getattr(call.func, "__self__", None), *call.args) if isinstance(x, torch.Tensor)]
    return [x.new_empty(0).set_(x.untyped_storage()) for x in tensors]


assert_same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, name):
    """A sum may cancel, and an activation's error is relative to its input."""
    atol = {"sum": 2e-4, "mean": 1e-6, "gelu": 2e-6}.get(name, max(torch.finfo(actual.dtype).tiny, 1e-37))
    rtol = max(2e-6, 2 * torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_an_operation_is_torchs_and_the_same_in_a_graph_and_at_once(cpu, name):
    compare = assert_same if name in EXACT else partial(assert_near, name=name)
    seeds = random.Random(name)
    for case in (EXACT | CLOSE)[name]:
        for seed in range(first := seeds.randrange(10**6), first + 5):
            theirs, in_graph, at_once = (case(Cases(seed, name not in FINITE_ONLY)) for _ in range(3))
            result = replayed(cpu, in_graph)
            compare(result, theirs())
            for ours, expected in zip(memory_of(in_graph), memory_of(theirs), strict=True):
                compare(ours, expected)
            with cpu.as_in_graphs():
                eager = at_once()
            assert_same(eager, result)


def test_the_cases_above_reach_every_operator():
    seen = set()
    calls = [case(Cases(1, special=False)) for cases in (EXACT | CLOSE).values() for case in cases]
    with HostGraphPool(native=lambda operator, *_, **__: seen.add(operator) or True).record():
        for call in calls:
            call()
    assert set(OPERATORS) - seen == set()


@pytest.mark.parametrize("name", CLOSE)
def test_a_row_has_the_same_bits_in_any_batch(cpu, name):
    rows = torch.randn(7, 601, generator=torch.Generator().manual_seed(0)) * 3
    for case in CLOSE[name]:
        call = case(Cases(0, special=False))
        function = partial(call.func, **call.keywords)
        with cpu.as_in_graphs():
            together, alone = function(rows.clone()), torch.cat([function(row.clone()) for row in rows.split(1)])
        assert_same(together, alone)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :4].mul_(x[:, 4:]),
        lambda x: x[:, 1:].copy_(x[:, :1]),
        lambda x: torch.add(x, x, alpha=3),
        lambda x: x + torch.tensor(0.22),  # torch would first round it to bfloat16
        lambda x: torch.div(x, 3, rounding_mode="floor"),
        lambda x: x.double(),
        lambda x: x.int(),
        lambda x: x**1.5,
        lambda x: functional.softplus(x, beta=2),
        lambda x: functional.pad(x, (1, -1)),
        lambda x: x.sum(0),
        lambda x: x[:, :0].sum(-1),
        lambda x: x[:, torch.tensor([1, 0])],
        lambda x: x.view(2, 2, 2, 2, 2, 1, 1).neg(),
    ],
)
def test_what_the_kernels_cannot_do_stays_with_torch(cpu, function):
    x = torch.linspace(-3, 3, 32, dtype=torch.bfloat16).view(4, 8)
    expected = function(x.clone())
    assert_same(replayed(cpu, partial(function, x.clone()), callbacks=1), expected)
    with cpu.as_in_graphs():
        eager = function(x.clone())
    assert_same(eager, expected)


def test_torch_still_refuses_to_write_one_address_twice(cpu):
    with pytest.raises(RuntimeError, match="more than one element"), cpu.as_in_graphs():
        torch.zeros(1).expand(4).add_(torch.ones(4))


@pytest.mark.parametrize(("look_up", "index"), [(torch.embedding, 5), (torch.embedding, -1), (T.__getitem__, -6)])
def test_an_index_out_of_range_is_an_error(cpu, look_up, index):
    with pytest.raises(RuntimeError, match="index is out of range"):
        replayed(cpu, partial(look_up, torch.ones(5, 3), torch.tensor([0, index])))


def test_eager_torch_may_depend_on_values(cpu):
    x = torch.arange(6.0).view(3, 2)
    with cpu.as_in_graphs():
        chosen = x[x[:, 0] > 1].tolist()
    assert chosen == [[2, 3], [4, 5]]


def test_a_callback_runs_torchs_own_kernels_at_once_as_in_a_graph(cpu):
    x, out = torch.linspace(-3, 3, 1000), torch.empty(1000)
    with cpu.as_in_graphs():
        ours = x.tanh()
        call_on_host(lambda: out.copy_(x.tanh()))
    assert torch.equal(out, x.tanh())
    assert not torch.equal(out, ours)


def test_a_pools_function_without_keywords_is_offered_no_operation_that_has_them():
    offered, x = [], torch.ones(3)
    with HostGraphPool(native=lambda operator, result, arguments: offered.append(operator)).record() as graph:
        torch.add(x, x, alpha=2).neg()
    assert (offered, graph.callbacks) == ([torch.ops.aten.neg.default], 2)
