import pytest
import torch

from runner_plugins.attention.mla import workspace_tokens
from runner_strategies import EngineTraits, Layout, ModelTraits

MODEL = ModelTraits(name="", architecture="", dtype=torch.float32, vocab_size=1, hidden_size=1)


@pytest.mark.parametrize(
    ("asked", "max_model_len", "ranks", "expected"),
    [
        (0, 163_840, 1, 65_536),
        (0, 163_840, 3, 65_280),
        (0, 1000, 1, 1024),
        (1, 163_840, 1, 1280),  # a block for each request
        (1, 163_840, 3, 1536),
        (4097, 163_840, 1, 4224),
        (4097, 163_840, 4, 4608),
        (100_096, 163_840, 1, 100_096),
    ],
)
def test_workspace_size(asked, max_model_len, ranks, expected):
    limits = {"max_requests": 10, "max_tokens": 512, "block_size": 128, "layout": Layout(decode_context=ranks)}
    assert workspace_tokens(asked, EngineTraits(model=MODEL, max_model_len=max_model_len, **limits)) == expected
