"""What the sampler costs on an accelerator. It runs on meta tensors at Qwen3's vocabulary, so a host read is an error.

A launch is an upload, a download, a Triton kernel, or a torch operator that is neither a view nor a bare allocation.
The count covers `Sampler.sample` and `RequestState.advance`, from the float32 logits on.
"""

from collections import Counter
from contextlib import nullcontext
from itertools import cycle
from unittest import mock

import numpy as np
import pytest
import torch
from attrs import evolve
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ascend
from ascend import wheel
from ascend.torch_operators import DeviceRules
from runner_backends import AcceleratorBackend
from runner_backends.cuda import sampling as cuda_sampling
from runner_backends.npu.sampling import NpuSampling
from runner_core.memory import sampler_needs
from runner_core.peak_bytes import PeakBytes
from runner_core.sampling.options import SamplingOptions, ThinkingMarkers
from runner_core.schedule import Grammar
from support.ranks import apart
from support.sampling import Steps

VOCAB, PROMPT = 151_936, [1, 2, 3]
PLAIN = SamplingOptions(temperature=0.7)
TRUNCATED = evolve(PLAIN, top_k=20, top_p=0.8, min_p=0.05, seed=1)
PENALISED = evolve(TRUNCATED, repetition_penalty=1.1, presence_penalty=1, frequency_penalty=0.1, logprobs=5)
RULED = evolve(PENALISED, allowed_ids=[1, 2], logit_bias={1: 2}, min_tokens=9, stop_ids=[2], bad_words=[[1, 2]])
# Requests take these options in turn.
MIXES = {
    "greedy": [SamplingOptions(top_k=5)],
    "unsorted": [evolve(PLAIN, min_p=0.1), PLAIN, SamplingOptions(top_p=0.5)],
    "sampled": [TRUNCATED, PLAIN, SamplingOptions()],
    "penalties and logprobs": [PENALISED, SamplingOptions(logprob_ids=[4, 5]), PLAIN],
    "everything": [evolve(RULED, thinking_budget=3, forced_ids=[1]), PLAIN],
}
MOST_LAUNCHES = {"greedy": 15, "unsorted": 15, "sampled": 15, "penalties and logprobs": 40}
# torch_npu has no operator that verifies drafts, so that takes several of torch's.
ASCEND_WITH_DRAFTS = {"greedy": 18, "unsorted": 33, "sampled": 33, "penalties and logprobs": 72}
NO_LAUNCH = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}


class Launches(TorchDispatchMode):
    """Counts launches by name, and fails on a host tensor that did not go through `Backend.upload`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        devices = {leaf.device.type for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)}
        result = operator(*arguments, **(keywords or {}))
        if "meta" in devices or any(getattr(leaf, "is_meta", False) for leaf in tree_leaves(result)):
            assert "cpu" not in devices, f"{name} would wait for the device"
            if not operator.is_view and name not in NO_LAUNCH:
                self.counts[name] += 1
        return result


class OnMeta:
    device = torch.device("meta")
    graph_pool = None
    launches = Launches()

    def upload(self, array):
        self.launches.counts["upload"] += 1
        return torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, device="meta")

    def download(self, tensor):
        self.launches.counts["download"] += 1
        return lambda: pytest.fail("the step waited for a download")


class CountedKernels:
    def __getattr__(self, name):
        kernel = mock.MagicMock()
        kernel.__getitem__ = lambda _, grid: lambda *_, **__: OnMeta.launches.counts.update([name] * all(grid))
        return kernel


def on_meta(test):
    """Gives the test the backend that `name` names, and a context with the device's own rules."""

    def npu():
        ascend.install()
        test(type("Npu", (OnMeta, NpuSampling), {})(None), DeviceRules)

    def named(name):
        if name == "npu":
            wheel.contents()  # while there is still a network
            return apart(npu)()
        base = cuda_sampling.CudaSampling if name == "cuda" else AcceleratorBackend
        with mock.patch.object(cuda_sampling, "kernels", CountedKernels()):
            return test(type("Other", (OnMeta, base), {})(None), nullcontext)

    return named


def step(backend, rules, mix, requests, drafts=0, *, constrained=False, **settings):
    """Admits the requests and samples once. Returns the engine's traits and the launches of the sampling."""
    markers, names = ThinkingMarkers([1], [2], [3, 2]), [str(index) for index in range(requests)]
    with rules(), OnMeta.launches:
        steps = Steps(backend, VOCAB, requests, drafts, overlapped=True, thinking=markers, **settings)
        steps.sampler.warm_up()
        for name, options in zip(names, cycle(mix), strict=False):
            steps.add(name, PROMPT, options)
        batch = steps.schedule(dict.fromkeys(names, 2), {name: [1] * drafts for name in names if drafts})
        logits = torch.empty(batch.num_tokens, VOCAB, device="meta")
        bitmask = np.zeros((batch.num_tokens, VOCAB // 32), dtype=np.int32)
        OnMeta.launches.counts.clear()
        assert steps.sample(batch, logits, Grammar(names, bitmask) if constrained else None).failed == {}
    return steps.engine, OnMeta.launches.counts.copy()


@pytest.mark.parametrize("name", ["cuda", "npu"])
@on_meta
def test_launches_are_few_and_do_not_grow_with_the_batch(backend, rules):
    for mix, options in MIXES.items():
        for drafts in (0, 3):
            sizes = (1, 3, 64) if drafts or mix == "everything" else (1, 3, 64, 1024)
            one, *counts = (
                step(backend, rules, options, size, drafts, constrained=mix == "everything")[1] for size in sizes
            )
            assert all(count == counts[0] for count in counts)
            assert one.total() <= counts[0].total()
            assert counts[0]["download"] == 1
            limits = ASCEND_WITH_DRAFTS if drafts and isinstance(backend, NpuSampling) else MOST_LAUNCHES
            if mix in limits:
                assert counts[0].total() <= limits[mix], (mix, drafts, counts[0])


@pytest.mark.parametrize("name", ["cuda", "npu", "portable"])
@on_meta
def test_only_top_k_and_top_p_sort(backend, rules):
    def sorts(mix):
        return bool({"sort", "topk", "npu_top_k_top_p"} & set(step(backend, rules, MIXES[mix], 8)[1]))

    assert (sorts("greedy"), sorts("unsorted")) == (False, False)
    assert sorts("sampled") != isinstance(backend, cuda_sampling.CudaSampling)


@pytest.mark.parametrize("name", ["cuda", "npu", "portable"])
@on_meta
def test_1024_requests_fit_the_memory_plan(backend, rules):
    for processed, mix in ((False, [RULED]), (False, [*[RULED] * 63, PLAIN]), (True, [RULED])):
        with PeakBytes() as measured:
            engine, _ = step(backend, rules, mix, 1024, constrained=True, report_processed=processed, count_nans=True)
        planned = sum(sampler_needs(engine, backend))
        assert planned / 3 < measured.peak <= planned  # the plan also has operators' workspaces, which are not seen


@pytest.mark.parametrize(
    "fault",
    [
        lambda tensor: tensor[torch.arange(2)],
        lambda tensor: tensor.bincount(),
        lambda tensor: int(tensor[0]),
    ],
    ids=["host index", "bincount", "read"],
)
def test_the_count_notices_a_wait(fault):
    tensor = torch.zeros(3, dtype=torch.int64, device="meta")
    with pytest.raises((AssertionError, RuntimeError)), Launches():
        fault(tensor)
