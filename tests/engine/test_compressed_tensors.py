"""What the compressed-tensors library packs gives the results of what it restores."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from runner_plugins.formats.compressed_tensors.schemes import scheme_for
from support.checkpoints import tiny
from support.compressed import INPUT_RANGE, SCHEMES, compressed, scheme_of
from support.engines import engine
from support.marks import slow_but
from support.oracle import assert_matches, prompts
from support.quantized import WHOLE_GROUPS


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme(scheme):
    stored, restored = compressed(tiny("qwen3_moe"), scheme)
    with engine(stored, {"graph": {"sizes": [2], "token_sizes": [64]}}) as e:
        assert_matches(restored, e.generate(prompts(3, 70)))
        assert e.stats["graph_replays"] > 0 == e.stats["graph_callbacks"]


@pytest.mark.parametrize("scheme", slow_but(SCHEMES, "w4a16_zero_points"))
def test_latent_attention_and_the_indexer(scheme):
    """Every matrix is quantised, also those that vLLM builds in 16 bits whatever the checkpoint has."""
    stored, restored = compressed(tiny("deepseek_v32", **WHOLE_GROUPS), scheme, plain=("embed_tokens",))
    with engine(stored) as e:
        assert_matches(restored, e.generate(prompts(3, 70)))


@pytest.mark.parametrize("scheme", ["w8a16", "w4a16_zero_points"])
def test_a_quantised_output_layer(scheme):
    stored, restored = compressed(tiny("llama", intermediate_size=96), scheme, plain=("embed_tokens",))
    with engine(stored) as e:
        assert_matches(restored, e.generate(prompts(3, 40)))
        head = e.worker.get_model().lm_head.quant_method.linear.operand
        assert (
            head.values.nbytes <= head.outputs * head.inputs * (4 if "w4" in scheme else 8) // 8 * 1.25
        )  # with padding


@pytest.mark.parametrize("scheme", ["w8a8_static", "fp8_static", "mxfp4", "mxfp8", "nvfp4"])
def test_inputs_are_rounded_as_the_library_rounds_them(scheme):
    settings, layer = scheme_of(scheme), torch.nn.Module()
    layer.quantization_status = QuantizationStatus.FROZEN
    if scheme == "nvfp4":
        layer.input_global_scale = generate_gparam(*INPUT_RANGE)
    elif not settings.input_activations.dynamic:
        layer.input_scale, layer.input_zero_point = calculate_qparams(*INPUT_RANGE, settings.input_activations)
    layout = {"mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized", "nvfp4": "nvfp4-pack-quantized"}
    ours = scheme_for(settings.weights, settings.input_activations, layout.get(scheme, "naive-quantized"))
    tensors = {
        name: getattr(layer, name, torch.ones(1)).to(stored.dtype).view(1, 1, 1)
        for name, stored in ours.tensors.items()
    }
    x = torch.randn(1, 50, 128, generator=torch.Generator().manual_seed(0)).mul(2)
    x = x.bfloat16().float() if scheme.startswith("mx") else x  # these fall exactly on the edge between two scales
    expected = forward_quantize(layer, x, "input", settings.input_activations)
    assert not torch.equal(expected, x)
    torch.testing.assert_close(ours.read(tensors).input_quantization.rounded(x), expected)
