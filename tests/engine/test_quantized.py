"""8-bit checkpoints give the results of their dequantised form, and stay at 8 bits."""

import pytest

from runner_strategies import PackedWeight
from support.checkpoints import tiny
from support.engines import engine, refused
from support.families import tiny_checkpoint
from support.oracle import assert_matches, prompts
from support.quantized import FORMATS, FOUR_BITS, compressed_tensors, quantized, rewritten


@pytest.mark.parametrize(
    ("family", "format", "backend"),
    [
        *(("deepseek_v32", format, "cpu") for format in FORMATS),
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
        experts, head = model.model.layers[1].mlp.experts.down, model.lm_head.quant_method.linear.operand
        assert (isinstance(experts, PackedWeight), isinstance(head, PackedWeight)) == packed
        assert experts.values.dtype.itemsize == 1
        assert isinstance(e.runner.target.model.layers[0].weights.prolog.down, PackedWeight)
        assert max(parameter.numel() for parameter in model.parameters()) <= 64  # no second copy is left behind


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (FOUR_BITS, "awq quantisation"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}, "gptq quantisation"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "per-tensor scales"),
        (compressed_tensors("pack-quantized", num_bits=4), "symmetric 4-bit weights"),
        (compressed_tensors(symmetric=False), "asymmetric 8-bit"),
    ],
    ids=["awq", "gptq", "fp8-per-tensor", "4-bit", "asymmetric"],
)
def test_other_formats_are_refused_by_name(config, message):
    refused(message, rewritten(tiny("llama"), quantization_config=config), dtype="float16")


@pytest.mark.parametrize("format", ["fp8", "compressed-tensors"])
def test_quantising_while_loading_is_refused_by_name(format):
    refused(rf"quantising while loading \(--quantization {format}\)", tiny("llama"), quantization=format)


def test_8_bit_experts_through_the_transformers_backend():
    stored, restored = quantized(tiny_checkpoint("olmoe"), "w8a8")
    with engine(stored, {"graph": {"mode": "none"}}) as e:
        assert_matches(restored, e.generate(prompts(3, 40)))


def test_a_modelslim_checkpoint_is_refused_by_name():
    checkpoint = rewritten(quantized(tiny("llama"), "w8a8")[0], quantization_config=None)
    with open(f"{checkpoint}/quant_model_description.json", "w") as description:
        description.write('{"model_quant_type": "W8A8"}')
    refused("ModelSlim", checkpoint)


@pytest.mark.parametrize(
    ("format", "tensor", "message"),
    [
        ("block_fp8", "mlp.experts.7.up_proj.weight_scale_inv", r"w13_weight_scale_inv \(from index \[7, 2\]\)"),
        ("w8a8", "mlp.experts.3.down_proj.weight", r"w2_weight \(from index \[3, 0\]\)"),
        ("w8a8", "self_attn.kv_b_proj.weight_scale", "kv_b_proj.weight_scale"),
        ("block_fp8", "mlp.gate.e_score_correction_bias", "e_score_correction_bias"),
    ],
)
def test_a_missing_tensor_is_named(format, tensor, message):
    stored, _ = quantized(tiny("deepseek_v3"), format)
    refused(
        f"lacks tensors for .*{message}", rewritten(stored, lambda tensors: tensors.pop(f"model.layers.1.{tensor}"))
    )
