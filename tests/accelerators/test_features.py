"""LoRA, images, pooling and new weights on the stand-ins for Ascend and CUDA. No result comes from hardware."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from ascend.marks import emulated
from ascend.torch_operators import INT64, ON_AI_CORE, SHIFTS
from support.adapters import adapter
from support.checkpoints import tiny
from support.engines import engine, greedy, refused
from support.images import IMAGE_FLAGS, picture, tiny_vision
from support.marks import slow
from support.oracle import logprob_errors, prompts
from support.pooling import random_encoder
from support.ranks import apart
from vllm_kernels import emulated_gpu

# Every expert is chosen, or rounding would flip near ties.
ALL_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
LATENT = {**ALL_EXPERTS, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
ROUNDING = 0.3  # what 16 bits may change in a logprob


@contextmanager
def running(backend, model, **flags):
    flags = {"dtype": "bfloat16", "block_size": 128 if backend == "npu" else 16, "max_num_seqs": 2, **flags}
    with engine(model, {"backend": backend, "graph": {"sizes": [2]}}, **flags) as e:
        yield e


def adapters_and_new_weights(backend):
    old, new = (tiny("deepseek_v3", seed, **LATENT) for seed in (0, 1))
    with running(backend, old, enable_lora=True) as e:
        for model in (old, new):
            adapted, bare = e.generate(prompts(70, 9), greedy(4), lora_request=[adapter(model).request(), None])
            assert logprob_errors(adapter(model).oracle, [adapted]).abs().max() < ROUNDING
            assert logprob_errors(model, [adapted]).abs().max() > ROUNDING > logprob_errors(model, [bare]).abs().max()
            e.llm.collective_rpc("reload_weights", kwargs={"weights_path": new})
        assert e.stats["graph_replays"]


def images(backend, family="qwen3_vl"):
    vision = tiny_vision(family)
    # The tests run Triton's interpreter, which has no bfloat16, and vLLM's tower would use it.
    without_triton = patch("vllm.model_executor.models.qwen3_vl.HAS_TRITON", False)
    with without_triton, running(backend, vision.checkpoint, **IMAGE_FLAGS) as e:
        outputs = e.generate([vision.prompt("See @ here", picture(1))], greedy(4))
        assert logprob_errors(vision.oracle(picture(1)), outputs).abs().max() < ROUNDING
        assert e.stats["graph_replays"]


def images_that_attend_both_ways(backend):
    images(backend, "gemma3")


def an_encoder(backend):
    model, checkpoint = random_encoder("bert", hidden_size=256)
    # vLLM's class unpacks token types with shifts. Ascend runs those on its AI CPU, which the emulator would refuse.
    shifts = patch.dict(ON_AI_CORE, dict.fromkeys(SHIFTS.split(), INT64))
    with shifts, running(backend, checkpoint, skip_tokenizer_init=False, max_num_batched_tokens=256) as e:
        outputs = e.llm.embed([{"prompt_token_ids": text} for text in prompts(140, 9)], use_tqdm=False)
    for text, output in zip(prompts(140, 9), outputs, strict=True):
        expected = model(torch.tensor([text])).last_hidden_state[0, 0]
        assert torch.cosine_similarity(torch.tensor(output.outputs.embedding), expected, 0) > 0.999


CASES = [adapters_and_new_weights, *map(slow, [images, images_that_attend_both_ways, an_encoder])]


@pytest.mark.parametrize("case", CASES)
@emulated
def test_on_the_emulated_npu(case):
    case("npu")


@pytest.mark.parametrize("case", CASES)
@apart
def test_on_stand_ins_for_vllms_kernels(case):
    with emulated_gpu():
        case("cuda")


@emulated
def test_sleep_is_refused_by_name():
    refused(
        "does not support sleep mode on",
        tiny("llama"),
        {"backend": "npu"},
        enable_sleep_mode=True,
        dtype="bfloat16",
        block_size=128,
    )
