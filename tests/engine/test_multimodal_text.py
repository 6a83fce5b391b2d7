"""Text from multimodal checkpoints, without their towers."""

import pytest
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

from support.engines import engine, greedy, refused
from support.multimodal import MULTIMODAL, tiny_multimodal
from support.oracle import assert_matches, prompts

TEXT_ONLY = {"language_model_only": True, "skip_tokenizer_init": False}
ONE_GRAPH = {"graph": {"sizes": [2], "token_sizes": [64]}}


@pytest.mark.parametrize("family", MULTIMODAL)
def test_text_is_right_and_no_tower_is_held(family, caplog):
    model, checkpoint = tiny_multimodal(family)
    with engine(checkpoint, ONE_GRAPH, **TEXT_ONLY) as e:
        assert_matches(model, e.generate(prompts(5, 75), greedy(4)))
        assert not any(isinstance(layer, RotaryEmbeddingBase) for layer in e.worker.get_model().modules())
    assert "unused" not in caplog.text


def test_the_refusal_names_the_flag():
    refused("pass --language-model-only", tiny_multimodal("qwen3_vl")[1], skip_tokenizer_init=False)
