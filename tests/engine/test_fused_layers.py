"""Matrices that are loaded as one layer share their input, so they must round it alike."""

import json
from pathlib import Path

import pytest

from support.checkpoints import tiny
from support.engines import engine, refused
from support.oracle import assert_matches, prompts
from support.quantized import as_modelslim, compressed_tensors, quantized, rewritten

ODD_ONES = [("llama", "k_proj"), ("llama", "up_proj"), ("qwen3_moe", "down_proj")]


def compressed_asymmetric(family, ending):
    stored, restored = quantized(tiny(family), "w8a8")
    settings = compressed_tensors()
    groups = settings["config_groups"]
    inputs = {**groups["all"]["input_activations"], "symmetric": False}
    groups["odd"] = {**groups["all"], "targets": [f"re:.*{ending}$"], "input_activations": inputs}
    groups["all"]["targets"] = [f"re:(?!.*{ending}$).*_proj$"]
    return rewritten(stored, quantization_config=settings), restored


def modelslim_without_rounding(family, ending):
    stored, restored = as_modelslim(tiny(family))
    path = Path(folder := rewritten(stored)) / "quant_model_description.json"
    kinds = {name: "W8A16" if f".{ending}." in name else kind for name, kind in json.loads(path.read_text()).items()}
    path.write_text(json.dumps(kinds))
    return folder, restored


@pytest.mark.parametrize("written", [compressed_asymmetric, modelslim_without_rounding])
@pytest.mark.parametrize(("family", "ending"), ODD_ONES)
def test_one_that_differs_is_refused(written, family, ending):
    refused(
        f"{ending}.* are loaded as one layer, but the checkpoint rounds their inputs differently",
        written(family, ending)[0],
    )


@pytest.mark.parametrize("written", [compressed_asymmetric, modelslim_without_rounding])
def test_a_layer_of_its_own_may_differ(written):
    stored, restored = written("llama", "down_proj")
    with engine(stored) as e:
        assert_matches(restored, e.generate(prompts(3, 20)))
