"""Quantised checkpoints and 8-bit caches in an engine on the npu backend. The device is emulated."""

import pytest
import torch

from ascend.marks import emulated
from ascend.runtime import Device
from support.checkpoints import tiny
from support.engines import engine, greedy, refused
from support.marks import slow
from support.oracle import errors_against_float32, prompts
from support.quantized import quantized, rewritten
from support.ranks import spread
from support.written import fixture

FLAGS = {"dtype": "bfloat16", "block_size": 128, "max_model_len": 384, "max_num_batched_tokens": 192, "max_num_seqs": 4}
NPU = {"backend": "npu", "graph": {"sizes": [2]}}
MTP = {"strategies": {"proposer": "mtp"}, "plugins": {"mtp": {"tokens": 1, "adaptive": False}}}
AS_CHECKPOINT = {"weights": {"activations": "checkpoint"}}
INT8_CACHE = {**FLAGS, "kv_cache_dtype": "int8_per_token_head"}
# The least that the fused operators take. Every expert is chosen, or rounding would flip near ties.
DEEPSEEK = {"hidden_size": 1024, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK |= {"qk_rope_head_dim": 64, "n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
SPARSE = {**DEEPSEEK, "index_head_dim": 128, "index_topk": 256}


def calls(e):
    return set(e.on_ranks(lambda _: Device.current.calls)[0])


def portable(e):
    return e.on_ranks(lambda worker: {op.__name__ for op in worker.runner.selection.backend.portable_operations})[0]


def assert_close_to(oracle, e, *lengths, most):
    errors, _ = errors_against_float32(oracle, e.generate(prompts(*lengths), greedy(5)), torch.bfloat16)
    assert errors.abs().mean() < most
    assert e.stats["graph_replays"] > 0


def distance_from_reference(model, outputs):
    """The median error of the tokens' logprobs. It leaves out the few that a near tie between experts has flipped."""
    texts = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in outputs]
    with engine(model, {"backend": "reference", **AS_CHECKPOINT}, enforce_eager=True) as e:
        scored = e.generate(texts, greedy(1, prompt_logprobs=0))
    errors = []
    for output, score in zip(outputs, scored, strict=True):
        tokens, ours = output.outputs[0].token_ids, output.outputs[0].logprobs
        theirs = score.prompt_logprobs[-len(tokens) :]
        errors += [a[token].logprob - b[token].logprob for token, a, b in zip(tokens, ours, theirs, strict=True)]
    return torch.tensor(errors).abs().median()


@pytest.mark.parametrize(
    ("name", "dtype", "operators"),
    [
        ("deepseek", "bfloat16", {"npu_quantize", "grouped W4A8", "grouped W8A8"}),
        slow("deepseek_fak", "bfloat16", {"npu_dynamic_quant", "grouped W8A8"}),
        slow("qwen3_smooth", "bfloat16", {"npu_quantize", "npu_scatter_pa_kv_cache"}),
        slow("qwen3_mixed", "float16", {"npu_quantize", "npu_weight_quant_batchmatmul"}),
        slow("qwen3_moe_grouped", "float16", {"grouped weight-only"}),
        slow("qwen3_flatquant", "bfloat16", {"npu_kronecker_quant"}),
    ],
)
@emulated
def test_modelslims_checkpoints(name, dtype, operators):
    model, drafts = fixture(f"modelslim_{name}"), "deepseek" in name
    with engine(model, NPU | AS_CHECKPOINT | (MTP if drafts else {}), **{**FLAGS, "dtype": dtype}) as e:
        outputs = e.generate(prompts(20, 3, vocab=200), greedy(8))
        assert operators <= calls(e)
        assert not portable(e) & {"linear", "experts", "normalize", "add_normalize", "write_kv"}
        assert e.stats["graph_replays"] > 0
        assert bool(e.stats["drafted"]) == bool(e.stats["draft_graph_replays"]) == drafts
    # In bfloat16, some inputs round to the next step. Four bits have the largest steps.
    assert distance_from_reference(model, outputs) < (0.5 if "flatquant" in name else 0.08)


@pytest.mark.slow
@emulated
def test_static_w8a8_is_rounded_by_token_only_for_the_fused_prolog():
    model, _ = quantized(tiny("deepseek_v3", **DEEPSEEK), "w8a8_static")
    for profile, is_fused in ((NPU, True), (NPU | AS_CHECKPOINT, False)):
        Device.current.calls.clear()
        with engine(model, profile, **FLAGS) as e:
            outputs = e.generate(prompts(20, 3), greedy(8))
            assert "npu_quantize" in calls(e)
            assert ("npu_mla_prolog_v3" in calls(e)) == is_fused
        assert distance_from_reference(model, outputs) < 0.15


def in_awq(source):
    """A checkpoint of random codes in AWQ's layout, and its dequantised twin."""
    random, restored = torch.Generator().manual_seed(0), {}

    def words(codes):
        return (codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]] << torch.arange(0, 32, 4)).sum(2).int()

    def store(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight, layer = tensors.pop(name), name.removesuffix("weight")
            codes = torch.randint(16, weight.shape, generator=random)
            zeros = torch.randint(6, 10, (len(weight), weight.shape[1] // 32), generator=random)
            scales = ((torch.rand(zeros.shape, generator=random) + 0.5) * weight.std() / 5).half()
            restored[name] = (codes - zeros.repeat_interleave(32, 1)) * scales.float().repeat_interleave(32, 1)
            stored = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}
            tensors.update({layer + part: tensor.contiguous() for part, tensor in stored.items()})

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    stored = rewritten(source, store, quantization_config=settings | {"modules_to_not_convert": ["mlp.gate"]})
    return stored, rewritten(source, lambda tensors: tensors.update(restored))


@pytest.mark.parametrize("layout", [{}, slow({"tp": 2}), slow({"tp": 2, "ep": True})], ids=str)
@emulated
def test_awq_with_an_int8_cache(layout):
    stored, restored = in_awq(tiny("qwen3_moe", head_dim=64, num_experts_per_tok=6, moe_intermediate_size=64))
    with spread(stored, NPU, layout, **INT8_CACHE) if layout else engine(stored, NPU, **INT8_CACHE) as e:
        assert_close_to(restored, e, 200, 3, most=0.05)
        assert {"npu_weight_quant_batchmatmul", "grouped weight-only", "gqa, TND"} <= calls(e)
        assert not portable(e) & {"linear", "experts", "paged_attention", "write_kv"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "layout", "operator"),
    [
        ("deepseek_v3", DEEPSEEK, {"tp": 2, "dcp": 2}, "latent, TND, lse"),
        ("deepseek_v3", DEEPSEEK, {"pcp": 2}, "latent, TND_NTD"),
        ("deepseek_v32", SPARSE, {"tp": 2}, "npu_lightning_indexer"),
    ],
    ids=["dcp", "pcp", "sfa"],
)
@emulated
def test_an_int8_latent_cache_across_ranks(family, sizes, layout, operator):
    stored, restored = quantized(tiny(family, **sizes), "w8a8")
    with spread(stored, NPU, layout, **INT8_CACHE) as e:
        assert_close_to(restored, e, 140, 3, most=0.13)  # activations are quantised too
        assert {"npu_mla_prolog_v3", operator} <= calls(e)


@pytest.mark.slow
@emulated
def test_what_start_up_refuses():
    model = tiny("qwen3", head_dim=64, intermediate_size=64)
    refused("KV cache only as int8, not FP8", model, NPU, kv_cache_dtype="fp8", **FLAGS)
    refused("must repack 4-bit weights", in_awq(model)[0], {**NPU, "weights": {"packing": "never"}}, **FLAGS)
