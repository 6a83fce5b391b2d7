"""The cuda backend: its runtime, and the operations that have Triton kernels. `vllm_adapter` adds vLLM's kernels."""

import subprocess
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import triton
from torch import Tensor

from runner_backends import AcceleratorGraph, AcceleratorGraphPool, HostBackend
from runner_backends.cuda import caches, launches
from runner_backends.cuda.products import CudaProducts
from runner_backends.cuda.sampling import CudaSampling
from runner_graph import unrecorded
from runner_strategies import (
    AnyWeight,
    Backend,
    CacheFormat,
    Convolution,
    DeviceAllToAll,
    EngineTraits,
    ExpertSite,
    GraphPool,
    Group,
    InputQuantization,
    KVCache,
    Partial,
    Pending,
    QuantizedCache,
    Refusal,
    Rotary,
    Scoring,
    Sequences,
    StateSlots,
    Weight,
    kernel,
)

ALL2ALL_BACKENDS = "deepep_low_latency", "deepep_high_throughput", "flashinfer_nvlink_one_sided"


def _weak(tensor: Tensor) -> Tensor:
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _driver_version() -> str:
    try:
        query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        return subprocess.check_output(query, text=True, timeout=30).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def _is_standard(cache: KVCache) -> bool:
    """Another subclass has a format that the kernels do not know."""
    return type(cache) in (KVCache, QuantizedCache)


def _takes_attention(cache: KVCache, scoring: Scoring, selected: Tensor | None) -> bool:
    # With selected keys, the kernel does not know a query's position.
    if selected is not None and (scoring.extensions or scoring.window):
        return False
    return type(cache) is KVCache or (type(cache) is QuantizedCache and cache.key_part is not None)


def _takes_indexer(cache: KVCache) -> bool:
    return type(cache) is KVCache or (type(cache) is QuantizedCache and cache.key_part is None)


def _is_decoding(slots: StateSlots) -> bool:
    return slots.is_stepwise and slots.query_starts.longest_run is not None


class WeightFormats(Protocol):
    """What the kernels for quantised weights want. Those are vLLM's, so the adapter supplies it."""

    def input_rounding(self, weight: Weight) -> InputQuantization | None:
        """See `Backend.input_rounding`."""

    def pack(self, weight: Weight) -> AnyWeight:
        """See `Backend.pack`."""


class CudaBackend(CudaProducts, CudaSampling):
    """Our Triton kernels and CUDA graphs. Where vLLM is installed, its kernels are tried first."""

    vllm_adapter: ClassVar[str | None] = "runner_backends.cuda.vllm_adapter"
    platform = None
    runtime = torch.cuda
    default_graph_mode = "full_and_piecewise"
    default_packing = "quantized"
    model_dtype: torch.dtype | None = None
    """The type that the engine computes in, once `check_engine` has seen it."""
    weight_formats: WeightFormats | None = None
    """Without it, weights stay as the checkpoint has them."""
    all_to_all_for: Callable[[Backend, ExpertSite, Group], DeviceAllToAll] | None = None
    """The adapter sets it, since the kernels come through vLLM."""

    def __new__(cls, options: Any) -> "CudaBackend":
        return super().__new__(Interpreted if triton.knobs.runtime.interpret else cls)

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.device = self._find_device()

    @classmethod
    def supports(cls, feature: str) -> bool:
        """Some of vLLM's all-to-all back ends."""
        return feature in [f"all2all_backend={name}" for name in ALL2ALL_BACKENDS]

    def device_all_to_all(self, site: ExpertSite, group: Group) -> DeviceAllToAll | None:
        """The back end that `--all2all-backend` names."""
        return None if self.all_to_all_for is None else self.all_to_all_for(self, site, group)

    def _find_device(self) -> torch.device:
        """The current GPU. This does not open it, as a server's parent process makes a backend too."""
        if not torch.cuda.device_count():
            raise Refusal("the cuda backend needs a GPU that torch can use")
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):  # cuBLAS cannot start while a stream is captured
            square = torch.ones(16, 16, device=self.device)
            torch.mm(square, square)
        return stream

    def versions(self) -> dict[str, str]:
        """The GPU, its driver, CUDA, NCCL and Triton."""
        gpu = torch.cuda.get_device_properties(self.device)
        model = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 20} MiB"
        return {
            "device": f"{torch.cuda.device_count()} x {model}",
            "driver": _driver_version(),
            "CUDA": str(torch.version.cuda),
            "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
            "triton": triton.__version__,
        }

    def check_engine(self, engine: EngineTraits) -> None:
        """Also notes the model's type, which packed scales must have."""
        super().check_engine(engine)
        self.model_dtype = engine.model.dtype

    def input_rounding(self, weight: Weight) -> InputQuantization | None:
        """The rounding of the fastest kernel for this weight."""
        return None if self.weight_formats is None else self.weight_formats.input_rounding(weight)

    def pack(self, weight: Weight) -> AnyWeight:
        """The weight as its kernel reads it."""
        return weight if self.weight_formats is None else self.weight_formats.pack(weight)

    def quantized_cache(self, pages: Tensor, format: CacheFormat, rope_pages: Tensor | None = None) -> KVCache:
        """The layout that the kernels read fastest."""
        return caches.laid_out(format, pages)

    def graph_pool(self) -> GraphPool:
        """A pool of CUDA graphs."""
        return AcceleratorGraphPool(
            torch.cuda, self._capture_stream, lambda: AcceleratorGraph(torch.cuda.CUDAGraph()), _weak
        )

    @kernel(Backend.rotate)
    def _rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        self.launch(launches.rotate, x, positions, rotary.table, rotary.interleaved)

    @kernel(Backend.write_kv, when=_is_standard)
    def _write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        self.launch(launches.write_kv, cache, keys, values, slots)

    @kernel(Backend.causal_conv, when=_is_decoding)
    def _causal_conv(self, x: Tensor, conv: Convolution, windows: Tensor, slots: StateSlots) -> Tensor:
        out = x.new_zeros(x.shape)
        self.launch(launches.convolve, out, x, conv, windows, slots)
        return out

    @kernel(Backend.paged_attention, when=_takes_attention, honours=["alibi"])
    def _paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        result = self._empty_partial(query, cache.value_size, out)
        self.launch(launches.attend, result, query, cache, sequences, scoring, selected)
        return result

    def compile_attention(self, query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring) -> None:
        """Compiles a layer's Triton attention, for a kernel that takes its first batch but will decline others."""
        result = self._empty_partial(query, cache.value_size, None)
        launches.attend(result, query, cache, sequences, scoring, only_compile=True)

    @kernel(Backend.attention)
    def _attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        result = self._empty_partial(query, values.shape[2], None)
        one_block = KVCache(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
        self.launch(launches.attend, result, query, one_block, None, scoring)
        return result

    def _empty_partial(self, query: Tensor, value_size: int, out: Tensor | None) -> Partial:
        if out is None:
            out = self.empty(*query.shape[:2], value_size, dtype=query.dtype)
        return Partial(out, self.empty(*query.shape[:2], dtype=torch.float32))

    @kernel(Backend.select_tokens, when=_takes_indexer)
    def _select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        self.launch(launches.select_tokens, out, scores, query, weights, cache, sequences)


def _interpret(function: Callable[..., object], *arguments: Any) -> None:
    with unrecorded(), np.errstate(all="ignore"):  # Triton's interpreter computes in NumPy
        function(*arguments)


class Interpreted(HostBackend, CudaBackend):
    """With TRITON_INTERPRET=1 the same kernels run on the host, slowly, and in the host's graphs."""

    vllm_adapter = None  # vLLM's kernels need a GPU
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.float16)  # NumPy has no bfloat16
    reads_on_host = False  # so the portable defaults are those that a GPU runs

    def _find_device(self) -> torch.device:
        return torch.device("cpu")

    def versions(self) -> dict[str, str]:
        """There is no GPU."""
        return {"device": "none: Triton's interpreter", "triton": triton.__version__}

    def start_beside(self, function: Callable[..., Tensor], *arguments: Tensor) -> Pending[Tensor]:
        """The interpreter has no streams."""
        return Backend.start_beside(self, function, *arguments)

    def compile_attention(self, query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring) -> None:
        """The interpreter compiles nothing."""

    def launch(self, function: Callable[..., object], *arguments: Any) -> None:
        """Each launch is a callback node, in which the interpreter may read tensors."""
        super().launch(_interpret, function, *arguments)
