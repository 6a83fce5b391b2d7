"""The cpu backend's products with quantised weights, against the reference backend, for each instruction set."""

import pytest
import torch
from attrs import evolve

from runner_backends.cpu import library, packing
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.reference import ReferenceBackend
from runner_core.conformance.formats import E2M1, E8M0, FP8, WEIGHT_KINDS, quantized_weight
from runner_strategies import (
    Activation,
    EngineTraits,
    ExpertMLP,
    InputQuantization,
    InputTransform,
    ModelTraits,
    Routing,
    Weight,
)
from support.operands import randn

REFERENCE = ReferenceBackend(None)
KINDS = [(kind, False) for kind in WEIGHT_KINDS] + [(kind, True) for kind, made in WEIGHT_KINDS.items() if made[1]]
every_kind = pytest.mark.parametrize(("kind", "rounds_inputs"), KINDS)


@pytest.fixture(params=library.usable_instructions())
def cpu(request):
    backend = CpuBackend(CpuOptions(instructions=request.param, threads=1))
    yield backend
    assert not backend.portable_operations


def replayed(backend, run):
    with backend.graph_pool().record() as graph:
        result = run()
    assert graph.callbacks == 0
    graph.replay()
    return result


def assert_close(actual, expected):
    """Both sides sum in float32 and round once, so they differ by at most one step of their type."""
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual, expected, rtol=max(torch.finfo(actual.dtype).eps, 1e-4), atol=1e-4)


def assert_rows_close(actual, expected):
    """For inputs that are computed and then rounded. One that lies between two values may go either way."""
    errors = (actual - expected).abs().amax(1)
    assert (errors > 1e-4).float().mean() <= 0.1
    assert errors.max() < 0.5


@every_kind
def test_linear(cpu, kind, rounds_inputs):
    odd = 48 if kind == "flatquant" else 42 if kind.startswith(("w4", "awq", "mx", "nv")) else 41
    for dtype, rows, outputs, inputs in (
        (torch.float32, 1, 70, 400),
        (torch.bfloat16, 5, 131, odd),
        (torch.float16, 100, 7, 144),
    ):
        weight, bias = quantized_weight(kind, (1, outputs, inputs), rounds_inputs=rounds_inputs), randn(outputs)
        x, packed = randn(rows, inputs + 3, dtype=dtype)[:, 3:], cpu.pack(weight)
        assert_close(cpu.linear(x, packed, bias), REFERENCE.linear(x, weight, bias))


def test_int8_inputs_are_multiplied_as_integers_with_vector_instructions(cpu):
    """Floats give the same results, so only the packed weight shows which kernel runs."""
    values, scales = torch.ones(1, 64, 128, dtype=torch.int8), torch.ones(1, 64, 1)
    packed = cpu.pack(Weight(values, scales, (1, 128), input_quantization=InputQuantization(torch.int8)))
    assert packed.in_integers == (cpu.options.instructions != "portable")


@pytest.mark.parametrize(
    ("kind", "dtype", "group"),
    [
        ("w8a8", torch.bfloat16, 32),
        ("w8a8_static", torch.float16, 32),
        ("w4a8_levels", torch.bfloat16, 64),
        ("w8a8", torch.float32, None),
        ("fp8", torch.bfloat16, None),
    ],
)
def test_a_16_bit_model_rounds_to_integers_in_groups(cpu, kind, dtype, group):
    model = ModelTraits(name="", architecture="Toy", dtype=dtype, vocab_size=8, hidden_size=8, config={})
    cpu.check_engine(EngineTraits(model=model, max_requests=1, max_tokens=8, max_model_len=8, block_size=16))
    weight = quantized_weight(kind, (1, 8, 256))
    rounding = cpu.input_rounding(weight)
    if group is None or cpu.options.instructions == "portable":
        assert rounding is None
    else:
        assert (rounding.group, rounding.scale) == (group, None)
        assert cpu.pack(evolve(weight, input_quantization=rounding)).in_integers


@pytest.mark.parametrize("kind", ["w8a8_groups", "w4a8_levels"])
def test_rows_of_many_groups(cpu, kind):
    """The groups of a row are rounded a vector's worth at a time."""
    weight, x = quantized_weight(kind, (1, 40, 35 * 64)), randn(7, 35 * 64) * torch.logspace(-2, 0, 35 * 64)
    assert_close(cpu.linear(x, cpu.pack(weight)), REFERENCE.linear(x, weight))


@every_kind
def test_gated_linear_and_linear_per_head_in_a_graph(cpu, kind, rounds_inputs):
    x = randn(4, 3, 80)
    for outputs in (64, 22):
        weight, bias = quantized_weight(kind, (1, outputs, 80), rounds_inputs=rounds_inputs), randn(outputs)
        packed = cpu.pack(weight)
        ours = replayed(cpu, lambda packed=packed, bias=bias: cpu.gated_linear(x[:, 0], packed, bias, Activation.GELU))
        assert_close(ours, REFERENCE.gated_linear(x[:, 0], weight, bias, Activation.GELU))
    weight, (ours, theirs) = quantized_weight(kind, (3, 21, 80), rounds_inputs=rounds_inputs), torch.empty(2, 4, 3, 21)
    packed = cpu.pack(weight)
    replayed(cpu, lambda: cpu.linear_per_head(x, packed, ours))
    REFERENCE.linear_per_head(x, weight, theirs)
    assert_close(ours, theirs)


def routed(tokens):
    return REFERENCE.route(randn(tokens, 5), Routing(top_k=2, local_ids=torch.tensor([-1, 2, 0, 1, 3])))


@every_kind
def test_experts_in_a_graph(cpu, kind, rounds_inputs):
    x, shared, choices = randn(30, 80), randn(30, 80, seed=1), routed(30)
    weights = [quantized_weight(kind, shape, rounds_inputs=rounds_inputs) for shape in ((4, 96, 80), (4, 80, 48))]
    packed = [cpu.pack(weight) for weight in weights]
    ours = replayed(cpu, lambda: cpu.experts(x, *choices, *packed, shared))
    (assert_rows_close if rounds_inputs else assert_close)(ours, REFERENCE.experts(x, *choices, *weights, shared))


@pytest.mark.parametrize("kind", ["mxfp4", "fp8_blocks", torch.bfloat16])
@pytest.mark.parametrize(
    "mlp",
    [
        ExpertMLP(alpha=1.702, limit=0.7, up_offset=1.0, gate_up_bias=randn(4, 76), down_bias=randn(4, 70)),
        ExpertMLP(activation=Activation.GELU_TANH, down_bias=randn(4, 70)),
        ExpertMLP(activation=Activation.GELU, limit=1.0),
        ExpertMLP(limit=0.3, limits_activated=True),
        ExpertMLP(activation=Activation.RELU2, gated=False, gate_up_bias=randn(4, 76)),
    ],
)
def test_custom_experts_in_a_graph(cpu, kind, mlp):
    x, choices = randn(9, 70), routed(9)
    weights = [
        quantized_weight(kind, shape, rounds_inputs=False)
        if kind in WEIGHT_KINDS
        else Weight(randn(*shape, dtype=kind) / 8)
        for shape in ((4, 76, 70), (4, 70, 38 if mlp.gated else 76))
    ]
    packed = [cpu.pack(weight) for weight in weights]
    ours = replayed(cpu, lambda: cpu.custom_experts(x, *choices, *packed, None, mlp))
    assert_close(ours, REFERENCE.custom_experts(x, *choices, *weights, None, mlp))


@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_embedding_reads_the_packed_table(cpu, kind):
    table, ids = evolve(quantized_weight(kind, (1, 70, 144)), use="lookup"), torch.arange(70).flip(0).view(7, 10)
    packed = cpu.pack(table)
    assert torch.equal(replayed(cpu, lambda: cpu.embed(ids, packed)), table.dequantized()[ids])


@every_kind
def test_a_row_does_not_depend_on_its_batch(cpu, kind, rounds_inputs):
    weight, x = quantized_weight(kind, (1, 40, 400), rounds_inputs=rounds_inputs), randn(100, 400)
    packed = cpu.pack(weight)
    whole = cpu.linear(x, packed)
    for rows in (*range(1, 15), 30):
        assert torch.equal(cpu.linear(x[:rows], packed), whole[:rows])


@pytest.mark.parametrize("kind", ["awq", "flatquant", "w8a8_static", "nvfp4"])
def test_a_product_does_not_depend_on_the_threads(cpu, kind):
    packed, x = cpu.pack(quantized_weight(kind, (1, 300, 160))), randn(200, 160)
    alone = cpu.linear(x, packed)
    cpu.library.threads = 3
    assert torch.equal(cpu.linear(x, packed), alone)


@pytest.mark.parametrize("bits", [4, None])
@pytest.mark.parametrize("block", [(1, 2), (3, 10), (16, 24), (128, 128), (1, 1000)])
def test_blocks_need_not_fit_words_panels_or_slabs(cpu, monkeypatch, bits, block):
    monkeypatch.setattr(packing, "SLAB_BYTES", 1)
    values = quantized_weight("w4a16" if bits else "w8a16", (1, 150, 302)).values
    scales = randn(1, -(-150 // block[0]), -(-302 // block[1])) / 500
    zero_points = (randn(*scales.shape, seed=1) * 2).round().clamp(-8, 7)
    weight = Weight(values, scales, block, bits=bits, zero_points=zero_points, encoding="offset")
    x = randn(3, 302)
    assert torch.equal(cpu.embed(torch.arange(150), cpu.pack(weight)), weight.dequantized())
    for group in (None, 16, block[1]):
        rounded = evolve(weight, input_quantization=InputQuantization(torch.int8, group=group, symmetric=False))
        assert_close(cpu.linear(x, cpu.pack(rounded)), REFERENCE.linear(x, rounded))
    assert_close(cpu.linear(x, cpu.pack(weight)), REFERENCE.linear(x, weight))


@pytest.mark.parametrize(
    "rounding",
    [
        InputQuantization(torch.int8, torch.tensor(0.25), zero_point=torch.tensor(3.0)),
        InputQuantization(torch.int8, bits=4, clip=0.8, group=20),
        InputQuantization(torch.int8, symmetric=False),
        InputQuantization(FP8, torch.tensor(0.125)),
        InputQuantization(FP8, group=7, scale_dtype=E8M0),
        InputQuantization(E2M1, torch.tensor(2.0)),
        InputQuantization(E2M1, group=16, scale_dtype=FP8, global_scale=torch.tensor(0.01)),
    ],
)
def test_inputs_are_rounded_bit_for_bit(cpu, rounding):
    ties, spread = torch.arange(-300, 300).view(12, 50) / 8, randn(40, 50) * torch.logspace(-5, 3, 40)[:, None]
    x = torch.cat([ties, spread, torch.zeros(1, 50)])
    identity = Weight(torch.eye(50)[None].to(FP8), torch.ones(1, 50, 1), (1, 50), input_quantization=rounding)
    # Only a group whose scale is rounded to zero gives values below this tolerance.
    torch.testing.assert_close(cpu.linear(x, cpu.pack(identity)), rounding.rounded(x), rtol=0, atol=1e-28)


@pytest.mark.parametrize("zero_point", [0, -128, 127])
def test_integer_products_are_exact_at_the_ends_of_their_range(cpu, zero_point):
    if cpu.library.instructions == "portable":
        pytest.skip("this build multiplies rounded inputs as floats")
    values = torch.tensor([-128, 127]).repeat(4096, 1).T.clone()
    values = torch.cat([values, (randn(30, 4096) * 200).clamp(-128, 127).long()])
    steps = values.roll(1, 0)[:7] - zero_point
    rounding = InputQuantization(torch.int8, torch.tensor(1.0), zero_point=torch.tensor(float(zero_point)))
    weight = Weight(values[None].to(torch.int8), torch.ones(1, 32, 1), (1, 4096), input_quantization=rounding)
    assert torch.equal(cpu.linear(steps.float(), cpu.pack(weight)), (steps @ values.T).float())


@pytest.mark.parametrize("kind", ["w8a8", "w8a8_static", "w8a8_groups", "fp8", "nvfp4"])
def test_rounding_does_not_hide_nan_or_spread_it_to_other_rows(cpu, kind):
    x = randn(2, 64)
    x[0, 9] = torch.nan
    product = cpu.linear(x, cpu.pack(quantized_weight(kind, (1, 5, 64))))
    assert product.isnan().tolist() == [[True] * 5, [False] * 5]


@pytest.mark.parametrize("kind", ["w4a16_groups", "awq", "mxfp4", "w8a16_zero_points"])
def test_codes_give_the_same_bits_when_subnormal_numbers_are_flushed(cpu, kind):
    """On AMD's processors that also switches between the two ways of reading a code."""
    cpu.library.threads = 1  # the setting belongs to a thread
    packed = cpu.pack(quantized_weight(kind, (1, 40, 400), rounds_inputs=False))
    x = randn(8, 400) * torch.logspace(-9, 6, 8)[:, None]
    expected = cpu.linear(x, packed)
    torch.set_flush_denormal(True)
    try:
        assert all(torch.equal(cpu.linear(x[:rows], packed), expected[:rows]) for rows in range(1, 9))
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(("height", "kept", "width"), [(14, 14, 6), (30, 15, 38), (2, 1, 64)])
def test_a_transform_may_keep_only_some_of_its_outputs(cpu, height, kept, width):
    transform = InputTransform(randn(height, height)[:, :kept] / height**0.5, randn(width, width).T / width**0.5)
    x, shape = randn(5, height * width, dtype=torch.bfloat16), (1, 9, kept * width)
    for plain in (quantized_weight("w4a16", shape), Weight(randn(*shape, dtype=torch.bfloat16) / 9)):
        weight = evolve(plain, input_transform=transform)
        assert_close(cpu.linear(x, cpu.pack(weight)), REFERENCE.linear(x, weight))
    with pytest.raises(ValueError, match=f"a weight with {height * width} inputs"):
        cpu.linear(x[:, 1:], cpu.pack(weight))


@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_packing_keeps_the_size_and_plans_it_on_the_meta_device(cpu, kind):
    weight = quantized_weight(kind, (2, 128, 512))
    names = [name for name in ("values", "scales", "zero_points", "output_scales") if getattr(weight, name) is not None]
    planned, packed = cpu.pack(evolve(weight, **{n: getattr(weight, n).to("meta") for n in names})), cpu.pack(weight)
    assert all(getattr(planned, name).is_meta for name in names)
    assert [(t.shape, t.dtype) for t in planned.tensors] == [(t.shape, t.dtype) for t in packed.tensors]
    assert sum(t.nbytes for t in packed.tensors) <= 1.032 * sum(t.nbytes for t in weight.tensors)


def test_kinds_that_the_kernels_cannot_read_stay_unpacked(cpu):
    weight = quantized_weight("w4a16", (1, 8, 32))
    for other in (evolve(weight, bits=2, block=(1, 64)), evolve(weight, scales=torch.ones(1, 8, 7), block=(1, 5))):
        assert cpu.pack(other) is other
