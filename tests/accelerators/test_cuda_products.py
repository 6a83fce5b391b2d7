"""Quantised weights and experts on our Triton kernel, in the interpreter, against the reference backend."""

import pytest
import torch
from attrs import evolve

from runner_backends.cuda import CudaBackend, products
from runner_backends.reference import ReferenceBackend
from runner_core.conformance.formats import WEIGHT_KINDS, quantized_weight
from runner_strategies import Activation, Backend, ExpertMLP, Weight
from support.operands import randn

REFERENCE, HALF = ReferenceBackend(None), torch.float16


def assert_near(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours.float() - theirs).norm() <= 2e-3 * theirs.norm()


def check_linear(weight, tokens=3):
    """Returns the operations that had no kernel."""
    backend, x, bias = CudaBackend(None), randn(tokens, weight.inputs, dtype=HALF), randn(weight.outputs)
    assert_near(backend.linear(x, weight, bias), REFERENCE.linear(x.float(), weight, bias))
    return backend.portable_operations


@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_every_kind_of_linear_layer(kind):
    assert not check_linear(quantized_weight(kind, (1, 70, 256)))


@pytest.mark.parametrize("tokens", [0, 20, 150])
def test_tokens_that_fill_no_tile(tokens):
    assert not check_linear(quantized_weight("fp8_blocks", (1, 130, 256), rounds_inputs=False), tokens)


@pytest.mark.parametrize("bits", [1, 2])
def test_codes_of_fewer_than_four_bits(bits):
    weight = quantized_weight("w4a16", (1, 20, 32))
    assert not check_linear(evolve(weight, bits=bits, block=(1, 128 // bits)))


def test_a_last_group_that_is_shorter():
    assert not check_linear(quantized_weight("w8a16_groups_zero_points", (1, 20, 80)))


def test_inputs_that_fill_no_step_are_declined():
    assert check_linear(quantized_weight("w8a16", (1, 20, 72))) == {Backend.linear}


@pytest.mark.parametrize(
    ("kind", "mlp"),
    [
        (None, products.SWIGLU),
        ("awq", ExpertMLP(activation=Activation.RELU2, gated=False)),
        ("nvfp4", ExpertMLP(alpha=1.702, limit=1.0, gate_up_bias=randn(3, 64), down_bias=randn(3, 64, seed=1))),
    ],
)
def test_experts_that_are_busy_idle_and_on_another_rank(kind, mlp):
    shapes = (3, 64, 64), (3, 64, 32 if mlp.gated else 64)
    stacks = [
        quantized_weight(kind, shape, rounds_inputs=False) if kind else Weight(randn(*shape, dtype=HALF) / 8)
        for shape in shapes
    ]
    backend, (x, shared) = CudaBackend(None), randn(2, 20, 64, dtype=HALF)
    routed = randn(20, 2).abs(), torch.tensor([[2, -1], [0, 2]] * 10, dtype=torch.int32)  # 2 has more than a tile
    ours = backend.custom_experts(x, *routed, *stacks, shared, mlp)
    assert_near(ours, REFERENCE.custom_experts(x.float(), *routed, *stacks, shared.float(), mlp))
    assert not backend.portable_operations


def test_experts_with_static_scales_of_their_own_are_declined():
    backend, stacks = CudaBackend(None), [quantized_weight("fp8_static", (2, rows, 32)) for rows in (64, 32)]
    backend.experts(randn(1, 32, dtype=HALF), torch.ones(1, 1), torch.ones(1, 1, dtype=torch.int32), *stacks, None)
    assert backend.portable_operations == {Backend.experts}
