"""The kernels in vLLM's wheel, as kernels of the cuda backend.

Each is added only on a GPU that can run it, and declines the sizes that it cannot take. Our Triton kernels and the
portable defaults run the rest.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from vllm.config import VllmConfig

from runner_backends.cuda import CudaBackend
from runner_backends.cuda.vllm_adapter import (
    all_to_all,
    attention,
    cache,
    fp8_attention,
    layers,
    marlin,
    recurrence,
    routing,
)
from runner_backends.cuda.vllm_adapter.experts import FusedExperts
from runner_backends.cuda.vllm_adapter.products import Products
from runner_backends.cuda.vllm_adapter.weights import KernelFormats
from runner_strategies import AnyWeight, Backend

DEFAULT_MAX_TOKENS = 8192

_just_in_time: WeakKeyDictionary[Backend, tuple[Products, FusedExperts]] = WeakKeyDictionary()


def register(backend: CudaBackend, config: VllmConfig | None = None, **_: Any) -> None:
    """Adds the kernels to the backend. It needs no configuration, and puts nothing on the device."""
    backend.int32_lengths = backend.bounds_queries = True
    for module in (attention, cache, fp8_attention, layers, marlin, recurrence, routing):
        module.add_kernels(backend)
    max_tokens = gathered_tokens = DEFAULT_MAX_TOKENS
    if config is not None:
        max_tokens, parallel = config.scheduler_config.max_num_batched_tokens, config.parallel_config
        # Experts see the tokens of all replicas, and each rank that holds a share of them rounds its share up.
        shares = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
        gathered_tokens = (max_tokens + shares) * parallel.data_parallel_size
        backend.all_to_all_for = partial(all_to_all.make, config=config)
    _just_in_time[backend] = Products(max_tokens), FusedExperts(gathered_tokens)
    for kernels in _just_in_time[backend]:
        kernels.add_kernels(backend)
    backend.weight_formats = KernelFormats(*_just_in_time[backend], backend.model_dtype)


def warm_up(backend: Backend, config: VllmConfig, weights: Iterable[AnyWeight], **_: Any) -> None:
    """Compiles every variant of vLLM's just-in-time kernels that a step can need.

    Call it outside a capture. Each model must have run or recorded a pass, which shows how its experts are called.
    """
    products, experts = _just_in_time[backend]
    products.warm_up(backend, weights, cast(torch.dtype, config.model_config.dtype))
    experts.warm_up(backend)
