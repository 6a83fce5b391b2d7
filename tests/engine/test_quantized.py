"""FP8, W8A8 and MXFP4 checkpoints give the results of their dequantised form, and keep their size."""

import pytest

from runner_strategies import PackedWeight
from support.checkpoints import tiny
from support.engines import engine
from support.families import tiny_checkpoint
from support.oracle import assert_matches, prompts
from support.quantized import gpt_oss_mxfp4, quantized


@pytest.mark.parametrize(
    ("family", "format", "backend"),
    [
        *(("deepseek_v32", format, "cpu") for format in ("block_fp8", "w8a8", "w8a8_static", "w8a8_fp8")),
        *(("deepseek_v3", format, backend) for format in ("block_fp8", "w8a8") for backend in ("cpu", "reference")),
        ("qwen3_moe", "w8a8", "cpu"),
        ("llama", "w8a8_static", "cpu"),
    ],
)
def test_equal_to_the_dequantised_checkpoint(family, format, backend):
    stored, restored = quantized(tiny(family), format)
    with engine(stored, {"backend": backend}) as e:
        assert_matches(restored, e.generate(prompts(3, 80)))
        assert e.stats["graph_replays"] > 0
        assert backend == "reference" or e.stats["graph_callbacks"] == 0


@pytest.mark.parametrize(
    ("policy", "packed"), [("never", (False, False)), ("quantized", (True, False)), ("always", (True, True))]
)
def test_packing_policy(policy, packed):
    stored, restored = quantized(tiny("deepseek_v3"), "block_fp8")
    with engine(stored, {"weights": {"packing": policy}}) as e:
        assert_matches(restored, e.generate(prompts(70)))
        model = e.worker.get_model()
        experts, head = model.model.layers[1].mlp.experts.site.down, model.lm_head.quant_method.linear.operand
        assert (isinstance(experts, PackedWeight), isinstance(head, PackedWeight)) == packed
        assert experts.values.dtype.itemsize == 1
        assert isinstance(e.runner.target.model.layers[0].weights.prolog.down, PackedWeight)
        assert max(parameter.numel() for parameter in model.parameters()) <= 64  # no second copy is left behind


@pytest.mark.parametrize("format", ["fp8_by_tensor", "fp8_static"])
def test_fp8_with_one_scale_for_each_tensor(format):
    stored, restored = quantized(tiny("qwen3_moe"), format)
    with engine(stored) as e:
        assert_matches(restored, e.generate(prompts(3, 80)))


def test_blocks_that_do_not_divide_a_width():
    """The low-rank query ends within a block, and vLLM joins the latent's projection on to it. So do the gates."""
    model = tiny("deepseek_v3", q_lora_rank=40, intermediate_size=72, moe_intermediate_size=24)
    stored, restored = quantized(model, "block_fp8")
    with engine(stored) as e:
        assert_matches(restored, e.generate(prompts(3, 80)))


def test_gpt_oss_in_mxfp4():
    stored, restored = gpt_oss_mxfp4()
    with engine(stored) as e:
        assert_matches(restored, e.generate(prompts(3, 80)))
        assert e.stats["graph_replays"] > 0 == e.stats["graph_callbacks"]
        experts = e.worker.get_model().model.layers[0].mlp.experts.site.down
        assert sum(tensor.nbytes for tensor in experts.tensors) * 8 == 4.25 * len(experts.values) * 64 * 64


def test_8_bit_experts_through_the_transformers_backend():
    stored, restored = quantized(tiny_checkpoint("olmoe"), "w8a8")
    with engine(stored, {"graph": {"mode": "none"}}) as e:
        assert_matches(restored, e.generate(prompts(3, 40)))
