"""Checkpoints from ModelSlim, AWQ, GPTQ and llm-compressor give the results of transformers on their weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from runner_core.bridge.commands.planning import plan
from support.checkpoints import edit_config, new_folder
from support.drafters import dspark, eagle, eagle3, record_drafts
from support.engines import arguments_for, engine, greedy, refused
from support.marks import slow_but
from support.oracle import assert_matches, assert_rounds_like, logprob_errors, prompts
from support.transfers import connector, decode_profile
from support.written import NAMES, fixture, reference, restored, source
from support.written.files import read_json

FEW_GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}
READABLE = [name for name in NAMES if name != "gptq_llama_act_order"]
WITH_CACHE_SCALES = [name for name in NAMES if name.endswith(("_fak", "_smooth", "_cache"))]
WITH_ROUNDED_INPUTS = [name for name in NAMES if name.startswith("modelslim") or "fp" in name]
MTP = {"strategies": {"proposer": "mtp"}, "plugins": {"mtp": {"tokens": 2, "adaptive": False}}}


def assert_native(name, stats):
    """Qwen3 with `attention_bias` runs on transformers' code, which has callbacks of its own."""
    assert stats["graph_replays"] > 0
    assert stats["graph_callbacks"] == 0 or read_json(name).get("attention_bias")


@pytest.mark.parametrize("name", READABLE)
def test_equal_to_the_dequantised_checkpoint(name):
    with engine(fixture(name), FEW_GRAPHS) as e:
        outputs = e.generate(prompts(3, 70))
        stats = e.stats
    if name in WITH_CACHE_SCALES:
        assert_rounds_like(reference(name), reference(name, rounds_cache=False), outputs)
    else:
        assert_matches(reference(name), outputs)
    assert_native(name, stats)


@pytest.mark.parametrize("name", slow_but(READABLE, "modelslim_qwen3_flatquant", "awq_qwen3_moe"))
def test_in_the_checkpoints_own_16_bit_type(name):
    """The oracle does not round inputs. The default may, and may then lose about what the checkpoint asks to."""

    def error(activations):
        profile = {"graph": {"mode": "none"}, "weights": {"activations": activations}}
        with engine(fixture(name), profile, dtype="auto") as e:
            return logprob_errors(reference(name), e.generate(prompts(3, 40))).abs().median()

    assert error("none") < 0.05
    assert (by_default := error("auto")) < 0.05 or by_default < 1.2 * error("checkpoint")


@pytest.mark.parametrize("name", slow_but(READABLE, "modelslim_deepseek_fak"))
def test_the_plan_is_what_start_up_does(name):
    flags = {"kv_cache_memory_bytes": 1 << 20}
    planned = plan(arguments_for(fixture(name), FEW_GRAPHS, **flags))
    with engine(fixture(name), FEW_GRAPHS, **flags) as e:
        weights, cache = e.stats["memory"]["weights"], e.llm.llm_engine.vllm_config.cache_config
    assert planned.needs.weights == pytest.approx(weights, rel=0.1)
    assert planned.kv_tokens == pytest.approx(cache.kv_cache_size_tokens, rel=0.02)


@pytest.mark.parametrize("name", ["modelslim_qwen3_smooth", "compressed_llama_fp8_cache", "awq_llama", "gptq_llama"])
def test_memory_can_be_planned_before_the_weights_are_downloaded(name):
    folder = shutil.copytree(
        fixture(name), new_folder(), ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True
    )
    assert plan(arguments_for(str(folder), FEW_GRAPHS)).refusals == []


def test_gptqs_reordered_groups_are_refused():
    refused("desc_act", fixture("gptq_llama_act_order"))


def test_naming_the_models_type_turns_a_checkpoints_cache_off():
    with engine(fixture("modelslim_qwen3_smooth"), FEW_GRAPHS, dtype="float16", kv_cache_dtype="float16") as e:
        assert {pages.dtype for pages in e.worker._access.pages} == {torch.float16}


@pytest.mark.parametrize("name", slow_but(WITH_ROUNDED_INPUTS, "modelslim_deepseek", "modelslim_qwen3_flatquant"))
def test_the_checkpoints_own_rounding_of_inputs(name):
    """The texts are short, since one value that rounds the other way changes all that follows it."""
    with engine(
        fixture(name), {"graph": {"sizes": [8], "token_sizes": [64]}, "weights": {"activations": "checkpoint"}}
    ) as e:
        outputs = e.generate(prompts(2, 3, 4, 5, 6, 7), greedy(3))
        stats = e.stats
    assert_rounds_like(reference(name, rounds_inputs=True), reference(name), outputs)
    assert_native(name, stats)


def test_vllm_ascends_flag():
    with engine(fixture("modelslim_qwen3_mixed"), FEW_GRAPHS, quantization="ascend") as e:
        assert_matches(reference("modelslim_qwen3_mixed"), e.generate(prompts(9)))


def edited(name, change):
    """A copy of a ModelSlim fixture whose tensors and description `change` has edited in place."""
    folder = Path(shutil.copytree(fixture(name), new_folder(), dirs_exist_ok=True))
    [weights], described = folder.glob("*.safetensors"), folder / "quant_model_description.json"
    tensors, description = load_file(weights), json.loads(described.read_text())
    change(tensors, description)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, weights)
    described.write_text(json.dumps(description))
    return str(folder)


def test_biases_that_only_quant_bias_holds():
    """The fixture's attention has biases. Rounding them to steps of `deq_scale` loses a little."""

    def drop_biases(tensors, description):
        for name in [name for name in tensors if name.startswith("model.layers.0.") and name.endswith("proj.bias")]:
            del tensors[name], description[name]

    checkpoint = edited("modelslim_qwen3_mixed", drop_biases)
    edit_config(checkpoint, attention_bias=False)
    with engine(checkpoint, FEW_GRAPHS) as e:
        assert_matches(reference("modelslim_qwen3_mixed"), e.generate(prompts(3, 40)), tolerance=0.01)


def test_norm_biases_in_latent_attention():
    """As smoothing does, each norm loses a shift that `quant_bias` of the next layers gives back."""
    readers = {"input_layernorm": ("q_a_proj", "kv_a_proj_with_mqa"), "self_attn.q_a_layernorm": ("q_b_proj",)}

    def shift(tensors, description):
        for norm, projections in readers.items():
            name = f"model.layers.1.{norm}"
            steps = torch.arange(len(tensors[f"{name}.weight"])) % 41 - 20
            for layer in (f"model.layers.1.self_attn.{projection}" for projection in projections):
                tensors[f"{layer}.quant_bias"] += (tensors[f"{layer}.weight"].long() @ steps).int()
            tensors[f"{name}.bias"], description[f"{name}.bias"] = -steps * tensors[f"{layer}.input_scale"], "FLOAT"

    with engine(edited("modelslim_deepseek", shift), FEW_GRAPHS, max_num_batched_tokens=256) as e:
        assert_matches(reference("modelslim_deepseek"), e.generate(prompts(3, 200)))


def drafts_of(checkpoint, profile, count=12):
    with engine(checkpoint, profile, async_scheduling=False) as e:
        made = record_drafts(e)
        e.generate(prompts(5, 30, 12, 7), greedy(count))
    assert made
    return {tuple(history): drafts for history, drafts in made}


def test_mtp_drafts_as_it_does_from_the_dequantised_checkpoint():
    assert drafts_of(fixture("modelslim_deepseek"), MTP) == drafts_of(restored("modelslim_deepseek"), MTP)


def test_mtps_rotation():
    """The rotation is a permutation, which the layer's own weights undo."""
    order = torch.randperm(64, generator=torch.Generator().manual_seed(0))

    def rotate(tensors, description):
        tensors["rot.weight"] = torch.eye(64)[order]
        description |= {"is_rot_used": True, "rot.weight": "FLOAT"}
        norm, projection = "model.layers.2.hnorm.weight", "model.layers.2.eh_proj.weight"
        tensors[norm], tensors[projection][:, 64:] = tensors[norm][order], tensors[projection][:, 64 + order]

    assert drafts_of(edited("modelslim_deepseek", rotate), MTP) == drafts_of(fixture("modelslim_deepseek"), MTP)


@pytest.mark.parametrize("make", [eagle3, dspark])
def test_a_head_reads_a_rotated_target_as_it_would_the_original(make):
    name, profile = "modelslim_qwen3_quarot", make().profile(tokens=1)
    rotated, original = (drafts_of(model, profile, count=20) for model in (fixture(name), source(name)))
    alike = [rotated[history] == original[history] for history in rotated.keys() & original.keys()]
    assert len(alike) > 20
    assert sum(alike) > 0.8 * len(alike)  # the rotated one is in 8 bits too


def test_a_head_that_needs_what_quarot_has_lost_is_refused():
    refused("QuaRot has changed the target's last hidden state", fixture("modelslim_qwen3_quarot"), eagle().profile())


@pytest.mark.parametrize("name", slow_but(["modelslim_qwen3_mixed", "awq_llama", "gptq_llama"], "awq_llama"))
def test_a_quantised_draft_model(name):
    def drafts(draft):
        options = {"model": draft, "tokens": 2, "adaptive": False}
        return drafts_of(
            eagle().target, {"strategies": {"proposer": "draft_model"}, "plugins": {"draft_model": options}}
        )

    assert drafts(fixture(name)) == drafts(restored(name))


def test_a_decode_node_releases_its_prefill_weights(tmp_path):
    flags = {"kv_transfer_config": connector(tmp_path, "kv_consumer")}
    with engine(fixture("modelslim_deepseek"), decode_profile(MTP), **flags) as e:
        assert_matches(reference("modelslim_deepseek"), e.generate(prompts(3, 70)))
        assert e.worker.selection.plugins["mla"].stats()["released_bytes"] > 0
        assert all(layer.weights.expansion is None for layer in e.runner.target.model.layers)
