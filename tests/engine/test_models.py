"""Each family gives transformers' tokens and logprobs."""

from itertools import product

import pytest
import torch

from support.checkpoints import SMOLLM, tiny
from support.engines import FEW_GRAPHS, engine, greedy
from support.marks import slow
from support.oracle import assert_matches, errors_against_float32, prompts

GPT2 = "distilbert/distilgpt2"
DENSE = ["llama", "llama_mqa", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3", "gpt2"]
WITH_EXPERTS = [
    *("deepseek_v2", "deepseek_v2_lite", "deepseek_v3", "deepseek_v3_yarn", "deepseek_v32", "glm_dsa", "qwen3_moe"),
]
TEXTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a land far beyond the sea, there"]


def assert_graph_use(stats, mode):
    if mode == "none":
        assert stats["eager_steps"] == {"graphs_off": stats["steps"]}
    else:
        assert stats["graph_replays"] > 0
        assert stats["eager_steps"] == {"prefill": stats["steps"] - stats["graph_replays"]}


@pytest.mark.parametrize(
    ("backend", "mode"),
    [("reference", "none"), ("cpu", "full_decode_only"), slow("reference", "full_decode_only"), slow("cpu", "none")],
)
@pytest.mark.parametrize("family", DENSE + WITH_EXPERTS)
def test_tiny_family(family, backend, mode):
    with engine(tiny(family), {"backend": backend, "graph": {"mode": mode}}) as e:
        assert_matches(tiny(family), e.generate(prompts(1, 17, 90), greedy(20)))
        assert e.stats["backend"] == backend
        if backend == "cpu":
            assert e.stats["graph_callbacks"] == 0
        assert_graph_use(e.stats, mode)


QUICK_REAL_WEIGHTS = [(SMOLLM, "cpu", "full_decode_only"), (GPT2, "reference", "none")]


@pytest.mark.parametrize(
    ("model", "backend", "mode"),
    [
        case if case in QUICK_REAL_WEIGHTS else slow(*case)
        for case in product([SMOLLM, GPT2], ["reference", "cpu"], ["none", "full_decode_only"])
    ],
)
def test_real_weights(model, backend, mode):
    with engine(model, {"backend": backend, "graph": {"mode": mode, "sizes": [4]}}, skip_tokenizer_init=False) as e:
        assert_matches(model, e.generate(TEXTS))
        assert_graph_use(e.stats, mode)
        if (model, backend, mode) == (SMOLLM, "cpu", "full_decode_only"):
            assert e.stats["graph_callbacks"] == 0


@pytest.mark.parametrize(
    ("family", "dtype"), [(SMOLLM, "bfloat16"), slow(SMOLLM, "float16"), *product(DENSE, ["bfloat16", "float16"])]
)
def test_16_bits_are_no_further_from_float32_than_transformers(family, dtype):
    if (family, dtype) in (("gemma2", "float16"), ("gemma3", "float16")):
        with pytest.raises(ValueError, match="does not support float16"), engine(tiny(family), dtype=dtype):
            pass
        return
    model, inputs = (SMOLLM, TEXTS) if family == SMOLLM else (tiny(family), prompts(*range(3, 80, 5)))
    with engine(model, FEW_GRAPHS if family == SMOLLM else None, dtype=dtype) as e:
        ours, theirs = errors_against_float32(model, e.generate(inputs, greedy(24, logprobs=20)), getattr(torch, dtype))
        assert e.stats["graph_callbacks"] == 0
    assert 0 < ours.norm() <= theirs.norm()


def test_sliding_and_full_layers_get_their_own_cache_groups():
    with engine(tiny("gemma2"), num_gpu_blocks_override=29) as e:
        assert_matches(tiny("gemma2"), e.generate(prompts(150), greedy(100)))  # 32 blocks, were none given back
        assert len(e.runner.state.tables) == 2


def test_portable_kernels_serve_a_model():
    with engine(tiny("llama"), {"plugins": {"cpu": {"instructions": "portable", "threads": 3}}}) as e:
        assert_matches(tiny("llama"), e.generate(prompts(5, 70)))
        assert e.runner.selection.backend.library.instructions == "portable"
