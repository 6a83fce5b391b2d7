"""The backend under test, as a process that runs checks sees it."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from attrs import frozen

from runner_core import registry
from runner_core.conformance.bench import USUAL_BLOCK_SIZE
from runner_core.conformance.faults import Skipped
from runner_core.conformance.rig import add_adapter_kernels
from runner_core.profile.schema import Profile
from runner_strategies import Backend, EngineTraits, ModelTraits, Refusal, Weight


@frozen
class Device:
    """A backend's name and options, from which any process can make it."""

    name: str
    profile: Profile

    def start(self, rank: int, address: str) -> "Device":
        """Prepares a new process, which has not yet imported vLLM."""
        if registry.load(self.name).platform is not None:
            os.environ.setdefault("RUNNER_PLATFORM", self.name)
        return self

    def backend(self, dtype: torch.dtype | None = None, *, with_adapter: bool = False) -> Backend:
        """A new backend. With a `dtype`, it is told of an engine that computes in that type."""
        kind = registry.load(self.name, "backend")
        backend: Backend = kind(registry.options_for(self.name, self.profile, kind))
        if dtype:
            backend.check_engine(_engine(dtype, backend.block_size or USUAL_BLOCK_SIZE))
        if with_adapter:
            add_adapter_kernels(self.name, backend)
        return backend


def _engine(dtype: torch.dtype, block_size: int) -> EngineTraits:
    """It is a decode node with latent attention, which no option of a backend refuses."""
    config = {"kv_lora_rank": 512}
    model = ModelTraits(name="", architecture="Toy", dtype=dtype, vocab_size=1000, hidden_size=1024, config=config)
    sizes = {"max_requests": 64, "max_tokens": 8192, "max_model_len": 8192, "block_size": block_size}
    return EngineTraits(model=model, decode_only=True, **sizes)  # type: ignore[arg-type]


def wait_for(backend: Backend) -> None:
    """Waits until the device has done all its work. It raises if a kernel has left the device unusable."""
    backend.download(backend.empty(1, dtype=torch.float32).zero_())()


def require_fp8(backend: Backend) -> None:
    """Raises `Skipped` if the backend refuses FP8 weights."""
    values = torch.empty(1, 128, 128, dtype=torch.float8_e4m3fn, device="meta")
    try:
        backend.pack(Weight(values, torch.empty(1, 1, 1, device="meta"), (128, 128)))
    except Refusal as refusal:
        raise Skipped(str(refusal)) from None


class KernelLog:
    """Notes which of a backend's kernels run from now on."""

    def __init__(self, backend: Backend) -> None:
        self.offered: set[str] = set()
        self.ran: set[str] = set()
        backend.wrap_kernels(self._noting)

    def _noting(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        name = getattr(kernel, "__qualname__", repr(kernel)).replace("._", ".").lstrip("_")
        self.offered.add(name)
        return partial(self._run, name, kernel)

    def _run(self, name: str, kernel: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.ran.add(name)
        return kernel(*arguments, **keywords)
