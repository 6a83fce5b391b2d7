"""The kernels in vLLM's wheel. torch has checked a call against the kernel's schema before it gets here."""

from torch import Tensor
from torch.utils._pytree import tree_leaves

from cuda_dry_run.ledger import LEDGER

NAMESPACES = {"_C", "_C_cache_ops", "_C_custom_ar", "_moe_C", "_vllm_fa2_C", "_vllm_fa3_C", "_flashmla_C"}

# Functions that run on the host.
ANSWERS = {
    "meta_size": 0,
    "init_custom_ar": 1,
    "allocate_shared_buffer_and_handle": (0, None),
    "open_mem_handle": 0,
    "get_graph_buffer_ipc_meta": ([], []),
    **dict.fromkeys(["register_buffer", "register_graph_buffers", "dispose", "free_shared_buffer"]),
    **dict.fromkeys(["cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"], True),
    **dict.fromkeys(["cutlass_scaled_mm_supports_fp4", "cutlass_group_gemm_supported"], False),
}
# For kernels that allocate their results, and for which vLLM has no rule.
RESULTS = {}


def call(func, args, kwargs):
    name = func.overloadpacket.__name__
    if name in ANSWERS:
        return ANSWERS[name]
    if any(isinstance(leaf, Tensor) and not leaf.is_meta for leaf in tree_leaves((args, kwargs))):
        raise RuntimeError(f"{func} cannot read a tensor on the host")
    LEDGER.launch(name := f"{func.namespace}.{name}")
    if name in RESULTS:
        defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
        return RESULTS[name](**defaults | dict(zip(defaults, args, strict=False)) | kwargs)
    return func(*args, **kwargs) if func._schema.returns else None
