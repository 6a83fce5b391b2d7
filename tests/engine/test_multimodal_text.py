"""Text from multimodal checkpoints, without their towers."""

import os

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.models.utils import StageMissingLayer

from runner_core.cli import main
from support.checkpoints import rename_tensors
from support.engines import FEW_GRAPHS, engine, greedy, load_class_here, refused
from support.marks import slow
from support.multimodal import MULTIMODAL, SMOLVLM, TOWER, multimodal_checkpoint, multimodal_model, tiny_multimodal
from support.oracle import assert_matches, prompts
from support.processes import runner_core
from support.ranks import apart, spread

TOKENIZER = {"skip_tokenizer_init": False}
TEXT_ONLY = {"language_model_only": True, **TOKENIZER}
TWO_GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}
EAGER = {"graph": {"mode": "none"}}
IMAGE = Image.new("RGB", (32, 32))


def assert_no_tower_is_held(module):
    """vLLM keeps a tower that it leaves out behind a placeholder, where `parameters` does not look."""
    towers = [layer.module for layer in module.modules() if isinstance(layer, StageMissingLayer)]
    assert towers
    assert all(tensor.is_meta for tower in towers for tensor in tower.parameters())
    held = [name for name, _ in module.named_parameters()]
    assert held
    assert all(name.startswith(("language_model.", "model.text_model.", "lm_head.")) for name in held)


@pytest.mark.parametrize("family", [name if name in ("qwen3_5", "gemma3") else slow(name) for name in MULTIMODAL])
def test_text_is_right_and_no_tower_is_held(family, caplog):
    model, checkpoint = tiny_multimodal(family)
    with engine(checkpoint, TWO_GRAPHS, **TEXT_ONLY) as e:
        assert_matches(model, e.generate(prompts(5, 75), greedy(4)))
        assert_no_tower_is_held(module := e.worker.get_model())
        assert not any(isinstance(layer, RotaryEmbeddingBase) for layer in module.modules())  # the backend rotates
    assert "unused" not in caplog.text


@pytest.mark.parametrize("is_tied", [False, True])
def test_limits_of_zero_do_as_well_and_the_outer_config_ties_the_head(is_tied):
    model = multimodal_model("smolvlm", {"tie_word_embeddings": not is_tied}, tie_word_embeddings=is_tied)
    with engine(multimodal_checkpoint(model), EAGER, limit_mm_per_prompt={"image": 0}, **TOKENIZER) as e:
        assert_matches(model, e.generate(prompts(9), greedy(4)))
        assert_no_tower_is_held(e.worker.get_model())


def test_the_text_models_tensors_are_still_checked():
    checkpoint = multimodal_checkpoint(multimodal_model("smolvlm"))
    rename_tensors(checkpoint, "text_model.norm.", "vision_model.norm.")
    refused("lacks tensors for model.text_model.norm.weight", checkpoint, **TEXT_ONLY)


def test_a_key_that_the_text_model_would_ignore_is_refused():
    checkpoint = multimodal_checkpoint(multimodal_model("smolvlm", {"hidden_act": "gelu"}))
    refused("hidden_act=gelu", checkpoint, **TEXT_ONLY, model_impl="vllm")


def test_an_image_fails_alone():
    model, checkpoint = tiny_multimodal("qwen3_5")
    with engine(checkpoint, EAGER, **TEXT_ONLY) as e:
        e.add("text", prompts(9)[0], greedy(4))
        e.step()
        with pytest.raises(ValueError, match="not available for text-only models"):
            e.generate([{"prompt": "What is this?", "multi_modal_data": {"image": IMAGE}}])
        assert_matches(model, e.drain())


def test_explain_counts_no_tower(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the command sets variables
    load_class_here("SmolVLMForConditionalGeneration")
    lines = []
    for width in (48, 1 << 16):
        checkpoint = multimodal_checkpoint(
            multimodal_model("smolvlm", vision_config=TOWER | {"intermediate_size": width})
        )
        assert main(["explain", checkpoint, "--language-model-only"]) == 0
        lines.append([line for line in capsys.readouterr().out.splitlines() if "weights" in line])
    assert lines[0] == lines[1] != []
    assert main(["explain", checkpoint]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "weights" in line] != lines[1]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}], ids=["tp", "pp"])
@apart
def test_several_ranks(sizes):
    model, checkpoint = tiny_multimodal("qwen3_vl")
    with spread(checkpoint, TWO_GRAPHS, sizes, **TEXT_ONLY) as e:
        assert_matches(model, e.generate(prompts(5, 75), greedy(4)))


@pytest.mark.slow
def test_the_real_smolvlm():
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32, attn_implementation="eager")
    prompt = AutoTokenizer.from_pretrained(SMOLVLM).encode("The capital of France is")
    with engine(SMOLVLM, FEW_GRAPHS, **TEXT_ONLY) as e:
        assert_matches(model.eval(), e.generate([prompt], greedy(8)))
        assert_no_tower_is_held(e.worker.get_model())


@pytest.mark.slow
def test_generate_with_the_real_smolvlm():
    question = "What is the capital of France?"
    result = runner_core("generate", question, "--model", SMOLVLM, "--max-tokens", "12", "--language-model-only")
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
