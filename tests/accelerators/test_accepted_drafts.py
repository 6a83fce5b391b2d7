"""Drafts that are accepted, on the stand-ins for Ascend and for vLLM's CUDA kernels. No result comes from hardware."""

import numpy as np
import pytest
import torch

from ascend.marks import emulated
from ascend.runtime import Device
from runner_backends.npu.noise import TableNoise
from runner_backends.reference import ReferenceBackend
from runner_strategies import Lengths
from support.checkpoints import VOCAB, tiny
from support.drafters import (
    HOT,
    assert_drafts_match,
    assert_sampled_from,
    dflash,
    draft_model,
    dspark,
    eagle,
    eagle3,
    mtp,
    record_drafts,
    usual_noise,
)
from support.engines import engine, greedy, refused
from support.marks import slow
from support.oracle import logits_of, prompts
from support.ranks import apart
from vllm_kernels import emulated_gpu

# Every expert is chosen, or rounding would flip near ties.
ALL_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
FLAGS = {"dtype": "bfloat16", "max_model_len": 384, "max_num_batched_tokens": 192, "max_num_seqs": 4}
ROUNDING = 0.3  # what 16 bits may change in a logit
# Each drafter, and how many drafts it makes. Heads of 64 are wide enough for the devices' own attention.
DRAFTERS = {
    "dflash": (lambda: dflash(tiny("qwen3", head_dim=64, num_hidden_layers=3), 16, head_dim=64), 16),
    "dspark": (lambda: dspark(head_dim=64, window=256), 3),
    "mtp": (lambda: mtp("deepseek_v3", **ALL_EXPERTS), 3),
    "mtp-3-layers": (lambda: mtp("deepseek_v3", layers=3, **ALL_EXPERTS), 3),
    "mtp-shared-index": (lambda: mtp("deepseek_v32", share_index=True, index_topk=256, **ALL_EXPERTS), 3),
    "eagle3": (eagle3, 3),
    "draft_model": (lambda: draft_model("llama", "llama"), 3),
}
NAMES = [name if name in ("dflash", "mtp-3-layers") else slow(name) for name in DRAFTERS]


def npu_noise(seed, position):
    """That backend draws from tables. They are read here on the host."""
    tables, positions = TableNoise(ReferenceBackend(None)), Lengths(torch.tensor([position]), np.array([position]))
    operands = tables.operands(np.array([seed]), positions, VOCAB)
    return tables.log_waits([torch.from_numpy(each) for each in operands], positions, VOCAB)[0]


def assert_drafts_accepted(name, backend, update, noise=usual_noise, **flags):
    make, tokens = DRAFTERS[name]
    tolerance = 1.0 if name == "eagle3" else ROUNDING  # in its target's eight layers, transformers errs as much
    pair, inputs = make(), prompts(3, 120)  # the second crosses a block of 128 while it drafts
    profile = pair.profile(tokens, update=update, backend=backend, graph={"sizes": [2]})
    with engine(pair.target, profile, **FLAGS | flags) as e:
        made = record_drafts(e)
        e.generate(inputs, greedy(4))
        assert_drafts_match(pair, made, tolerance=tolerance)
        answers = e.tokens(inputs, greedy(24, **HOT))
        assert_drafts_match(pair, made, **HOT, tolerance=tolerance, noise=noise)
        stats = e.stats
    for prompt, answer in zip(inputs, answers, strict=True):
        assert_sampled_from(
            logits_of(pair.oracle, prompt + answer[:-1]), answer, **HOT, tolerance=tolerance, noise=noise
        )
    assert stats["drafted"] > stats["accepted"] > stats["accepted_by_position"][1] > 0
    assert stats["draft_graph_replays"] > 0


@pytest.mark.parametrize("name", NAMES)
@emulated
def test_on_the_emulated_npu(name):
    assert_drafts_accepted(name, "npu", "host_params", npu_noise, block_size=128)
    assert name != "dflash" or "sparse_mode 0" in Device.current.calls


@pytest.mark.parametrize("name", NAMES)
@apart
def test_on_stand_ins_for_vllms_kernels(name):
    with emulated_gpu() as calls:
        assert_drafts_accepted(name, "cuda", "static_buffers")
    assert name != "dflash" or "fwd" in calls


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dflash", "mtp-shared-index"])
@apart
def test_on_our_triton_kernels(name):
    assert_drafts_accepted(name, "cuda", "static_buffers", dtype="float32")


@emulated
def test_lookups_on_the_emulated_npu():
    profile = {"backend": "npu", "strategies": {"proposer": "suffix"}, "graph": {"sizes": [2]}}
    with engine(tiny("qwen3", head_dim=64), profile, block_size=128, **FLAGS) as e:
        first, again = (e.tokens(prompts(120), greedy(40, **HOT)) for _ in range(2))
        assert first == again
        assert e.stats["accepted"] > 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
@apart
def test_a_quantised_output_layer_on_vllms_kernels(kind):
    pair, setting = mtp("deepseek_v3", **ALL_EXPERTS), {"draft_lm_head_quantization": kind}
    with emulated_gpu(), engine(pair.target, pair.profile(backend="cuda"), speculative_config=setting, **FLAGS) as e:
        made = record_drafts(e)
        e.generate(prompts(5, 20), greedy(8))
        assert_drafts_match(pair, made, tolerance=1.0)
        assert "linear" not in e.stats["portable_operations"]


@pytest.mark.parametrize("kind", ["fp8", slow("nvfp4")])
@emulated
def test_the_npu_refuses_those_formats_for_an_output_layer(kind):
    profile, setting = eagle().profile(update="host_params", backend="npu"), {"draft_lm_head_quantization": kind}
    refused("(?i)fp[48]", eagle().target, profile, speculative_config=setting, block_size=128, **FLAGS)
