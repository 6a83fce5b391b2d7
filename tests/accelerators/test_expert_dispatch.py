"""Experts on several ranks, on the stand-ins for Ascend and for CUDA. No result comes from hardware."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend.marks import emulated
from ascend.runtime import Device
from runner_backends.npu import NpuBackend, mc2
from runner_strategies import ExpertSite, Refusal, Weight
from support.checkpoints import tiny
from support.engines import greedy
from support.marks import slow
from support.oracle import logprob_errors, prompts
from support.quantized import quantized
from support.ranks import apart, spread
from support.streams import MissingWait, OrderedStream
from support.written import fixture
from vllm_kernels import all_to_all, emulated_gpu

FLAGS = {"dtype": "bfloat16", "max_model_len": 384, "max_num_batched_tokens": 320, "max_num_seqs": 4}
NPU = {"backend": "npu", "graph": {"sizes": [2]}, "strategies": {"dispatch": "all_to_all"}}
CUDA = {"backend": "cuda", "graph": {"sizes": [2], "mode": "full_decode_only"}}
OFTEN = {"enable_eplb": True, "eplb_config": {"step_interval": 4, "num_redundant_experts": 2}}
PCP, DP = {"pcp": 2, "ep": True}, {"dp": 2, "ep": True}


def assert_close(oracle, outputs, most=0.05):
    """The median leaves out the few tokens for which rounding flips a near tie between experts."""
    assert logprob_errors(oracle, outputs).abs().median() < most


def npu_calls(e):
    return e.on_ranks(lambda _: (dict(Device.current.calls), OrderedStream.forks))[0]


@pytest.mark.parametrize(
    ("soc", "changes", "sizes"),
    [
        (220, {}, DP),
        slow(253, {"hidden_size": 1024}, PCP),
        slow(220, {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}, DP),
        slow(220, {}, {"tp": 2, **DP}),
    ],
    ids=["A2", "A3", "one expert each", "tensor ranks"],
)
@emulated
def test_mc2_takes_what_fits_and_all_gather_the_rest(soc, changes, sizes):
    Device.current.soc_version, os.environ["HCCL_BUFFSIZE"] = soc, "5"
    model = tiny("deepseek_v3", **changes)
    with spread(model, NPU, sizes, block_size=128, **FLAGS) as e:
        before, _ = npu_calls(e)
        assert_close(model, e.generate(prompts(7), greedy(6)))  # one replica is idle
        short, _ = npu_calls(e)
        assert_close(model, e.generate(prompts(300, 3), greedy(3)))
        long, forks = npu_calls(e)
    routed, gathered = "npu_moe_distribute_dispatch_v2", "npu_moe_init_routing_v2"
    assert short[routed] - before[routed] >= 6
    assert short.get(gathered) == before.get(gathered)
    assert "n_group" in changes or "tp" in sizes or long[gathered] > short.get(gathered, 0)
    assert forks > 0


@pytest.mark.parametrize("name", ["w8a8", slow("w4a8"), slow("unquantised")])
@emulated
def test_experts_in_nz_move_and_travel_in_int8(name):
    """An engine that moves nothing and gathers is the oracle, as it rounds in the same places."""
    models = {"w4a8": lambda: fixture("modelslim_deepseek"), "unquantised": lambda: tiny("deepseek_v3")}
    model = models[name]() if name in models else quantized(tiny("deepseek_v3"), "w8a8")[0]
    profile, inputs, found = NPU | {"weights": {"packing": "always"}}, prompts(9, 30, vocab=200), []
    for dispatch, flags in (("all_gather", {}), ("all_to_all", OFTEN)):
        with spread(model, profile | {"strategies": {"dispatch": dispatch}}, PCP, block_size=128, **FLAGS | flags) as e:
            e.generate(inputs, greedy(14))
            scored = e.generate(inputs[1:], greedy(1, prompt_logprobs=0))[0].prompt_logprobs[1:]
            found.append(torch.tensor([entry.logprob for each in scored for entry in each.values()]))
            stats = e.stats
    assert stats["plugin_stats"]["eplb"]["moved_experts"] > 0
    assert (found[0] - found[1]).abs().median() < 0.03


def site_of(experts=256, ranks=16, hidden=7168, top_k=8):
    weight = Weight(torch.empty(experts // ranks, 32, hidden, device="meta"))
    held = np.arange(experts) * ranks // experts
    return ExpertSite(name="layer", experts=experts, top_k=top_k, gate_up=weight, down=weight, slot_ranks=held)


def test_the_buffer_limits_the_tokens(monkeypatch):
    """DeepSeek V3 on 16 ranks, by the formulas in the operator's documentation."""
    assert [mc2.most_tokens(site_of(), 16, soc) for soc in (220, 253)] == [56, 26]
    monkeypatch.setenv("HCCL_BUFFSIZE", "8192")
    assert [mc2.most_tokens(site_of(), 16, soc) for soc in (220, 253)] == [256, 512]
    monkeypatch.setenv("HCCL_BUFFSIZE", "4")
    with pytest.raises(Refusal, match="HCCL_BUFFSIZE of 4 MiB cannot hold one token"):
        mc2.most_tokens(site_of(), 16, 220)


@pytest.mark.parametrize(
    ("soc", "sizes", "message"),
    [
        (200, {}, "an Atlas A2 or A3"),
        (220, {"ranks": 12, "experts": 240}, "ranks, not 12"),
        (220, {"hidden": 8192}, "up to 7,168"),
        (253, {"hidden": 512}, "from 1,024 to 8,192, not 512"),
        (253, {"ranks": 12}, "equally many consecutive experts"),
        (253, {"top_k": 22}, "at most 16 experts for a token"),
        (253, {"experts": 2048}, "at most 1,024 experts"),
    ],
)
def test_what_mc2_can_never_take_is_refused(soc, sizes, message):
    with pytest.raises(Refusal, match=message):
        mc2.most_tokens(site_of(**sizes), sizes.get("ranks", 16), soc)


@emulated
def test_the_stand_in_fails_on_a_missing_wait():
    backend, x = NpuBackend(NpuBackend.Options()), torch.ones(2)
    assert backend.start_beside(torch.neg, x).wait().tolist() == [-1, -1]
    second = backend.runtime.Stream()
    with pytest.raises(MissingWait, match="without waiting for its inputs"), backend.runtime.stream(second):
        pass
    made = SimpleNamespace()
    pending = backend.start_beside(lambda x: vars(made).setdefault("result", x + 1), x)
    with pytest.raises(MissingWait, match="uses a result of another stream"):
        made.result.sum()
    assert pending.wait().sum() == 4
    with pytest.raises(MissingWait, match="nothing has waited"), backend.graph_pool().record():
        backend.start_beside(torch.neg, x)


@pytest.mark.parametrize(
    ("name", "dispatches"),
    [
        ("deepep_low_latency", "low latency"),
        slow("deepep_high_throughput", "high throughput"),
        slow("flashinfer_nvlink_one_sided", "one-sided"),
    ],
)
@apart
def test_vllms_back_ends_with_load_balancing(name, dispatches):
    all_to_all.install()
    model = tiny("deepseek_v3", hidden_size=2048)  # the least that DeepEP's low-latency kernels take
    with emulated_gpu(), spread(model, CUDA, DP, all2all_backend=name, **FLAGS | OFTEN) as e:
        assert_close(model, e.generate(prompts(7), greedy(10)) + e.generate(prompts(300, 3), greedy(3)))
        assert e.on_ranks(lambda _: set(all_to_all.SENT)) == [{dispatches}] * 2
        assert e.stats["graph_replays"] > 0
        assert e.stats["plugin_stats"]["eplb"]["moved_experts"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("alltoall_batched", "on a GPU, all-to-all needs --all2all-backend deepep_low_latency or"),
        ("deepep_low_latency", "needs a hidden size such as 2048, not 64"),
        ("nixl_ep", "does not support --all2all-backend nixl_ep"),
    ],
)
@apart
def test_what_a_gpu_cannot_do_is_refused(name, message):
    all_to_all.install()
    with emulated_gpu(), pytest.raises(Exception, match=message):
        spread(tiny("deepseek_v3"), CUDA, PCP, all2all_backend=name, **FLAGS).__enter__()
