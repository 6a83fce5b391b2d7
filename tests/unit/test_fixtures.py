"""The oracle of the written checkpoints agrees with their writers and with the models they came from."""

import pytest
import torch
from safetensors.torch import load_file

from support.oracle import logits_of, prompts
from support.written import NAMES, fixture, reference, restored, source
from support.written.files import CHECKPOINTS

EXPECTED = {path.stem: load_file(path) for path in sorted((CHECKPOINTS.parent / "expected").iterdir())}
# These writers move scales or rotations between layers, so only the whole model resembles its source.
TRANSFORMED = [name for name in NAMES if any(word in name for word in ("awq", "smooth", "flatquant", "quarot"))]


def recorded(suffix):
    return [name for name, tensors in EXPECTED.items() if any(key.endswith(suffix) for key in tensors)]


def error(actual, expected):
    return (actual - expected.float()).norm() / expected.float().norm()


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("name", recorded("logits"))
def test_logits_are_those_that_the_writer_simulates(name):
    expected = EXPECTED[name]
    # The writer rounds deq_scale and FlatQuant's weights to 16 bits in only one of its file and its simulation.
    assert error(reference(name)(expected["tokens"][None]).logits[0], expected["logits"]) < 0.02


@pytest.mark.parametrize("name", recorded(".input"))
def test_inputs_are_rounded_as_the_writer_simulates(name):
    model, expected = reference(name, rounds_inputs=True), EXPECTED[name]
    for layer in (key.removesuffix(".input") for key in expected if key.endswith(".input")):
        assert error(model.get_submodule(layer)(expected[f"{layer}.input"]), expected[f"{layer}.output"]) < 0.003


@pytest.mark.parametrize("name", recorded(".weight"))
def test_weights_are_those_that_the_writer_dequantises(name):
    actual = weights(restored(name))
    for key, rows in EXPECTED[name].items():
        assert error(actual[key][: len(rows)], rows) < torch.finfo(rows.dtype).eps, key


@pytest.mark.parametrize("name", [name for name in NAMES if name not in TRANSFORMED])
def test_weights_are_near_the_source(name):
    actual, expected = weights(restored(name)), weights(source(name))
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert error(actual[key], tensor) < 0.25, key


@pytest.mark.parametrize("name", TRANSFORMED)
def test_logits_are_near_the_source(name):
    tokens = prompts(32)[0]
    # Sharp attention magnifies 4-bit errors. Unrelated logits would be at 1.4.
    assert error(reference(name)(torch.tensor([tokens])).logits[0], logits_of(source(name), tokens)) < 0.6


@pytest.mark.parametrize("name", NAMES)
def test_each_rounding_acts_only_where_the_checkpoint_has_it(name):
    def logits(**options):
        return reference(name, **options)(torch.tensor(prompts(16))).logits

    plain = logits()
    weights_only = name.startswith(("awq", "gptq")) or name.endswith("w4a16")
    assert (1e-3 < error(logits(rounds_inputs=True), plain) < 0.6) != weights_only
    assert (1e-3 < error(logits(rounds_cache=False), plain) < 0.6) == name.endswith(("fak", "smooth", "fp8_cache"))


def test_the_stored_rotation_is_the_one_in_the_embeddings():
    name, key = "modelslim_qwen3_quarot", "model.embed_tokens.weight"
    rotation = load_file(f"{fixture(name)}/optional/quarot.safetensors")["global_rotation"]
    assert error(weights(source(name))[key].float() @ rotation, weights(restored(name))[key]) < 0.005


def test_both_layouts_of_grouped_weights_mean_the_same():
    packed, unpacked = (weights(restored(f"modelslim_qwen3_moe_{layout}")) for layout in ("grouped", "unpacked"))
    torch.testing.assert_close(packed, unpacked, rtol=0, atol=0)
