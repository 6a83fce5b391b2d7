"""`quantize` and `--quantization fp8` give the results of a checkpoint whose weights were rounded beforehand."""

import pytest
import torch

from runner_backends.cpu.library import Library
from runner_plugins.formats.online import LEVELS
from support.checkpoints import tiny
from support.drafters import served
from support.engines import SAMPLER_STEPS, engine, refused
from support.families import tiny_checkpoint
from support.marks import slow
from support.online import ROUNDINGS, rounded_beforehand, to_4_bits, to_8_bits
from support.oracle import assert_matches, assert_rounds_like, prompts, reference_model
from support.quantized import quantized


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("llama_mqa", "int8"),
        ("mtp-sfa", "int4"),
        slow("llama_mqa", "int4"),
        slow("mtp-mla", "int8"),
        slow("eagle", "int4"),
    ],
)
def test_by_the_profile(name, format):
    pair, profile = served(name)
    with engine(pair.target, {**profile, "weights": {"quantize": format}}) as e:
        assert_matches(rounded_beforehand(pair.oracle, format), e.generate(prompts(3, 80)))
        assert e.stats["graph_replays"] > 0
        assert set(e.stats["portable_operations"]) <= {*SAMPLER_STEPS, "read_keys"}
        assert bool(e.stats["drafted"]) == bool(pair.proposer)


def test_by_vllms_flag():
    with engine(tiny("qwen3_moe"), quantization="fp8") as e:
        assert_matches(rounded_beforehand(tiny("qwen3_moe"), "fp8", tables=False), e.generate(prompts(3, 80)))


@pytest.mark.parametrize("family", ["granitemoe", slow("olmoe"), slow("phi3")])
def test_other_layouts_of_a_checkpoint(family):
    """Experts that are stacked, transformers' own code, and projections that are fused."""
    model = tiny_checkpoint(family)
    profile = {"weights": {"quantize": "int8"}, "graph": {"mode": "none"}, "plugins": {"int8": {"vocabulary": False}}}
    with engine(model, profile) as e:
        assert_matches(rounded_beforehand(model, "int8", tables=False), e.generate(prompts(3, 40)))


def test_the_vocabulary_can_be_left_as_it_is():
    profile = {"weights": {"quantize": "int8"}, "plugins": {"int8": {"vocabulary": False}}}
    with engine(tiny("llama"), profile) as e:
        assert_matches(rounded_beforehand(tiny("llama"), "int8", tables=False), e.generate(prompts(3, 40)))


def round_inputs(module, group):
    def rounded(_, inputs):
        return torch.cat([to_8_bits(part) for part in inputs[0].split(group or inputs[0].shape[-1], -1)], -1)

    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(rounded)


@pytest.mark.parametrize(("profile", "group"), [("cpu_int8", 32), ("cpu_int4", 64)])
def test_the_cpus_profiles_round_inputs_in_groups(profile, group):
    restored = rounded_beforehand(tiny("llama"), profile)
    rounding = reference_model.__wrapped__(restored)
    round_inputs(rounding.model, group)
    round_inputs(rounding.lm_head, 32)
    with engine(tiny("llama"), [profile, {"weights": {"activations": "checkpoint"}}]) as e:
        assert_rounds_like(rounding, restored, e.generate(prompts(3, 9, 20)))


def test_a_16_bit_model_rounds_its_inputs_by_default():
    def logprobs(**weights):
        with engine(tiny("llama"), ["cpu_int8", {"weights": weights}], dtype="bfloat16") as e:
            outputs = e.generate(prompts(3, 9, 20))
        return [output.outputs[0].cumulative_logprob for output in outputs]

    rounded, unrounded = logprobs(activations="checkpoint"), logprobs(activations="none")
    assert rounded != unrounded
    assert logprobs() == (rounded if Library("auto", 1).layout.has_integers else unrounded)


def test_int8_rounds_its_inputs_on_request():
    restored = rounded_beforehand(tiny("llama"), "int8")
    rounding = reference_model.__wrapped__(restored)
    round_inputs(rounding.model, None)
    round_inputs(rounding.lm_head, 32)
    with engine(tiny("llama"), {"weights": {"quantize": "int8", "activations": "checkpoint"}}) as e:
        assert_rounds_like(rounding, restored, e.generate(prompts(3, 9, 20)))


@pytest.mark.parametrize("inputs", [256, 80])
def test_int4_errs_less_than_scaling_by_the_largest_weight(inputs):
    weight = torch.randn(64, inputs, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    groups = weight.split(32, dim=1)
    plain = torch.cat([(g / (s := g.abs().amax(1, keepdim=True).clamp(min=1e-9) / 7)).round() * s for g in groups], 1)
    assert (to_4_bits(weight) - weight).norm() < 0.9 * (plain - weight).norm()
    assert not to_4_bits(weight)[0].any()


@pytest.mark.parametrize("inputs", [256, 80])
def test_uneven_steps_take_the_nearest_level_and_err_less(inputs):
    weight = torch.randn(64, inputs, generator=torch.Generator().manual_seed(0))
    rounded = to_4_bits(weight, 64, even_steps=False)
    for original, found in zip(weight.split(64, 1), rounded.split(64, 1), strict=True):
        scales = found.gather(1, original.abs().argmax(1, keepdim=True)) / LEVELS[0]
        nearest = (original[..., None] - scales[..., None] * torch.tensor(LEVELS)).abs().amin(2)
        torch.testing.assert_close((found - original).abs(), nearest)
    assert (rounded - weight).norm() < 0.97 * (to_4_bits(weight, 64) - weight).norm()
    assert not to_4_bits(torch.zeros(1, inputs), 64, even_steps=False).any()


def test_int8_in_groups_errs_less_than_by_output():
    weight = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0))
    assert (ROUNDINGS["cpu_int8"](weight) - weight).norm() < 0.75 * (to_8_bits(weight) - weight).norm()


@pytest.mark.parametrize(
    ("format", "flags", "message"),
    [
        ("int4", {"quantization": "fp8"}, '--quantization fp8 and quantize = "int4" in the profile disagree'),
        ("int3", {}, "int3"),
        ("gqa", {}, "cannot serve as format"),
        (None, {"quantization": "compressed-tensors"}, r"cannot quantise while loading \(--quantization compressed"),
        (None, {"quantization": "ascend"}, "is not stored as ascend"),
    ],
)
def test_what_cannot_be_done_is_refused(format, flags, message):
    refused(message, tiny("llama"), {"weights": {"quantize": format} if format else {}}, **flags)


def test_a_quantised_checkpoint_is_not_quantised_again():
    refused("is quantised already", quantized(tiny("llama"), "w8a8")[0], {"weights": {"quantize": "int4"}})


def test_gpt_oss_in_16_bits_runs_but_cannot_be_quantised():
    with engine(tiny("gpt_oss"), {"graph": {"mode": "none"}}) as e:
        assert_matches(tiny("gpt_oss"), e.generate(prompts(3, 40)))
    refused("gpt-oss loads its experts in MXFP4 or in 16 bits", tiny("gpt_oss"), {"weights": {"quantize": "int8"}})
