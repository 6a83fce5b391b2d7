"""Stand-ins on the CPU for the CUDA kernels in vLLM's wheel.

Each operator is declared with the schema that the wheel's library holds, so vLLM's own Python wrappers run above it.
It checks the limits in the kernel's source, computes in plain float32, and is one node of a host graph. What a kernel
leaves unwritten becomes NaN.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from types import ModuleType
from unittest import mock

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import deep_gemm
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.ops import flashmla

from runner_backends.cuda import CudaBackend, vllm_adapter
from runner_backends.cuda import products as triton_products
from runner_backends.cuda.backend import Interpreted
from runner_backends.reference import ReferenceBackend
from runner_strategies import Backend
from vllm_kernels import attention, experts, layers, marlin, products, recurrence  # noqa: F401
from vllm_kernels.operators import OPERATORS, schema

EXTENSIONS = "vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C", "vllm._flashmla_C"
NEED_EXTENSIONS = "vllm.vllm_flash_attn", "vllm.third_party.flashmla"
fused_moe = import_module("vllm.model_executor.layers.fused_moe.fused_moe")


def _register_over_the_reference(backend, register=vllm_adapter.register, **arguments):
    """The reference stands in for our Triton kernels, which the interpreter runs slowly, and not in bfloat16."""
    for name in ("paged_attention", "attention", "rotate", "write_kv", "select_tokens"):
        default = getattr(ReferenceBackend(None), name)
        backend.add_kernel(
            getattr(Backend, name), lambda _, *a, default=default, **k: default(*a, **k), honours=["alibi"]
        )
    register(backend=backend, **arguments)


def with_vllm(dtype=torch.bfloat16):
    """The interpreted cuda backend for a model of this type, with the kernels that vLLM has for the emulated GPU."""
    backend = CudaBackend(None)
    backend.model_dtype = dtype
    vllm_adapter.register(backend)
    return backend


@contextmanager
def emulated_gpu(capability=90, *, has_nvcc=True):
    """Inside this block, vLLM's kernels run on the CPU as on a GPU of that compute capability.

    The interpreted cuda backend has its `vllm_adapter` too. It yields a count of the calls to each kernel.
    """
    calls = Counter()

    def counted(name, function):
        @wraps(function)
        def call(*arguments, **keywords):
            calls[name] += 1
            return function(*arguments, **keywords)

        return call

    with ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        def replace(owner, name, function):
            patch(owner, name, mock.create_autospec(getattr(owner, name), side_effect=counted(name, function)))

        for (namespace, name), function in OPERATORS.items():
            library = stack.enter_context(torch.library._scoped_library(namespace, "FRAGMENT"))
            library.define(schema(namespace, name))
            library.impl(name, counted(name, function), "CompositeImplicitAutograd")
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("mm.dtype", products.mm_to_float32, "CPU")

        found = DeviceCapability(*divmod(capability, 10))
        patch(type(current_platform), "get_device_capability", classmethod(lambda *_, **__: found))
        patch(_custom_ops, "current_platform", mock.Mock(wraps=current_platform, is_cuda=lambda: True))
        patch(Interpreted, "vllm_adapter", CudaBackend.vllm_adapter)
        patch(Interpreted, "dtypes", CudaBackend.dtypes)
        patch(triton_products, "HALF_TYPES", (torch.float16,))  # the interpreter has no bfloat16
        patch(vllm_adapter, "register", _register_over_the_reference)

        stack.callback(_forget_extensions)
        sys.modules.update({name: ModuleType(name) for name in EXTENSIONS})
        patch(fa_utils, "flash_attn_varlen_func", import_module("vllm.vllm_flash_attn").flash_attn_varlen_func)
        interface = import_module("vllm.third_party.flashmla.flash_mla_interface")
        for name in ("get_mla_metadata", "flash_mla_with_kvcache", "flash_mla_sparse_fwd"):
            patch(flashmla, name, getattr(interface, name))
        patch(flashmla, "_is_flashmla_available", lambda: (True, None))

        patch(deep_gemm, "is_deep_gemm_supported", lambda: has_nvcc and capability >= 90)
        patch(deep_gemm, "_fp8_gemm_nt_impl", counted("fp8_gemm_nt", products.fp8_gemm_nt))
        replace(fp8_utils, "w8a8_triton_block_scaled_mm", products.triton_block_scaled_mm)
        patch(deep_gemm, "is_deep_gemm_e8m0_used", deep_gemm.is_deep_gemm_supported)  # as by default
        replace(fused_moe, "fused_experts", experts.fused_experts)
        replace(fused_moe, "invoke_fused_moe_triton_kernel", experts.triton_product)
        patch(fused_moe, "get_moe_configs", lambda *_: None)  # the tuned ones are found by the GPU's name
        recurrence.interpret(patch, counted)
        yield calls


def _forget_extensions():
    for name in [name for name in sys.modules if name.startswith(EXTENSIONS + NEED_EXTENSIONS)]:
        del sys.modules[name]
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
