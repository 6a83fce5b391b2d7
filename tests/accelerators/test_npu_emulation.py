"""The emulated Ascend device must fail where a real one would."""

import os

import pytest
import torch

import ascend
from ascend import wheel
from ascend.torch_operators import DeviceRules, OffTheAiCore, Rejected
from runner_backends.npu import NpuBackend
from runner_core.blame import PluginError
from runner_core.sampling.sampler import Sampler
from support.checkpoints import tiny
from support.engines import engine
from support.oracle import prompts
from support.ranks import apart

WHOLE = torch.arange(6).view(2, 3)


@pytest.fixture(autouse=True)
def downloaded():
    wheel.contents()


@pytest.mark.parametrize(
    ("faulty", "error", "message", "mended"),
    [
        (lambda: (WHOLE > 1).cumprod(1), Rejected, "cumprod does not take torch.bool", lambda: (WHOLE > 1).sum(1)),
        (lambda: (WHOLE > 1).argmax(1), Rejected, "argmax does not take", lambda: (WHOLE > 1).int().argmax(1)),
        (lambda: WHOLE.int().max(1), Rejected, "max does not take torch.int32", lambda: WHOLE.int().amax(1)),
        (lambda: WHOLE >> 3, OffTheAiCore, "rshift of torch.int64 runs on the AI CPU", lambda: WHOLE.int() // 8),
        (lambda: WHOLE.int().cumsum(1), OffTheAiCore, "int64", lambda: WHOLE.cumsum(1, dtype=torch.int32)),
        (lambda: WHOLE.div(2, rounding_mode="floor"), OffTheAiCore, "floor_divide", lambda: WHOLE / 2),
        (lambda: WHOLE.argsort(), OffTheAiCore, "sort of torch.int64", lambda: WHOLE.float().argsort()),
        (lambda: WHOLE[WHOLE[:, :1] * 0, WHOLE[0]], OffTheAiCore, "unequal", lambda: WHOLE[WHOLE[0] * 0, WHOLE[0]]),
        (lambda: WHOLE.float().igamma(WHOLE + 1.0), OffTheAiCore, "runs on the host", lambda: WHOLE.float().exp()),
    ],
)
def test_torchs_operators(faulty, error, message, mended):
    with torch.inference_mode(), DeviceRules():
        mended()
        with pytest.raises(error, match=f"{message}.*{os.path.basename(__file__)}"):
            faulty()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [(lambda: (WHOLE > 1).cumprod(1), Rejected, "cumprod"), (lambda: WHOLE >> 33, OffTheAiCore, "rshift")],
    ids=["bool cumprod", "int64 shift"],
)
@apart
def test_a_fault_that_is_planted_in_the_sampler_fails_an_engines_step(fault, error, message):
    ascend.install()
    flags = {"dtype": "bfloat16", "block_size": 128, "enforce_eager": True}
    with engine(tiny("qwen3", head_dim=128), {"backend": "npu"}, **flags) as e:
        e.generate(prompts(3))
        sample = Sampler.sample
        Sampler.sample = lambda *arguments: (fault(), sample(*arguments))[1]
        with pytest.raises(error, match=message):
            e.generate(prompts(3))


@apart
def test_a_tensor_that_is_made_while_plugins_are_chosen_opens_the_device():
    device, construct = ascend.install(), NpuBackend.__init__

    def eager(backend, options):
        construct(backend, options)
        assert not device.is_initialized()
        torch.zeros(1, device=backend.device)
        assert device.is_initialized()
        raise EOFError

    NpuBackend.__init__ = eager
    with pytest.raises(PluginError, match="EOFError"), engine(tiny("qwen3", head_dim=128), {"backend": "npu"}):
        pass
