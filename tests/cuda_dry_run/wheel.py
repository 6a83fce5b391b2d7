"""The kernels in vLLM's wheel. torch has checked a call against the kernel's schema before it gets here."""

import shutil

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.utils import deep_gemm

from cuda_dry_run.ledger import LEDGER

NAMESPACES = {"_C", "_C_cache_ops", "_C_custom_ar", "_moe_C", "_vllm_fa2_C", "_vllm_fa3_C", "_flashmla_C", "deep_gemm"}
NAMESPACES |= {"_flashmla_extension_C"}

deep_gemm._deep_gemm_nvcc_path = lambda: shutil.which("true")  # without a compiler, vLLM does not offer DeepGEMM

# Functions that run on the host.
ANSWERS = {
    "meta_size": 0,
    "init_custom_ar": 1,
    "allocate_shared_buffer_and_handle": (0, None),
    "open_mem_handle": 0,
    "get_graph_buffer_ipc_meta": ([], []),
    **dict.fromkeys(["register_buffer", "register_graph_buffers", "dispose", "free_shared_buffer", "set_pdl"]),
    **dict.fromkeys(["cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"], True),
    **dict.fromkeys(["cutlass_scaled_mm_supports_fp4", "cutlass_group_gemm_supported"], False),
}


def _floats(like, *shape):
    return like.new_empty(shape, dtype=torch.float32)


def _flash_attention(q, out, cu_seqlens_q, seqused_k, **_):
    assert all(lengths is None or lengths.dtype == torch.int32 for lengths in (cu_seqlens_q, seqused_k))
    return [out, _floats(q, q.shape[1], len(q))]


def _dense_decode(q, seqlens_k, tile_scheduler_metadata, num_splits, out_, **_):
    if tile_scheduler_metadata is None:
        LEDGER.launch("_flashmla_C.schedule")
        tile_scheduler_metadata, num_splits = seqlens_k.new_empty(132, 8), seqlens_k.new_empty(len(q) + 1)
    return out_, _floats(q, len(q), q.shape[2], q.shape[1]), tile_scheduler_metadata, num_splits


def _fp8_decode(q, head_size_v, **_):
    return [q.new_empty(*q.shape[:3], head_size_v, dtype=torch.bfloat16), _floats(q, len(q), q.shape[2], q.shape[1])]


def _fp8_schedule(seqlens_k, **_):
    return [seqlens_k.new_empty(132, 8), seqlens_k.new_empty(len(seqlens_k) + 1)]


def _sparse_prefill(q, d_v, **_):
    return [q.new_empty(*q.shape[:2], d_v), _floats(q, *q.shape[:2]), _floats(q, *q.shape[:2])]


def _deep_gemm(a, b, **_):
    """DeepGEMM picks tiles by the sizes, and compiles each choice. Here any new size counts as a new choice."""
    LEDGER.compile("fp8_gemm_nt", (a.shape, b.shape))


# For kernels that allocate their results or compile, and for which vLLM has no rule.
RESULTS = {
    "_vllm_fa2_C.varlen_fwd": _flash_attention,
    "_vllm_fa3_C.fwd": lambda q, **named: [*_flash_attention(q, **named), _floats(q, 0), _floats(q, 0)],
    "_flashmla_C.dense_decode_fwd": _dense_decode,
    "_flashmla_C.sparse_prefill_fwd": _sparse_prefill,
    "_flashmla_extension_C.fwd_kvcache_mla_fp8": _fp8_decode,
    "_flashmla_extension_C.get_mla_decoding_metadata_dense_fp8": _fp8_schedule,
    "_moe_C.moe_wna16_marlin_gemm": lambda c_or_none, **_: c_or_none,
    "deep_gemm.fp8_fp4_gemm_nt": _deep_gemm,
}


def call(func, args, kwargs):
    name = func.overloadpacket.__name__
    if name in ANSWERS:
        return ANSWERS[name]
    if name == "swap_blocks_batch":  # its operands are lists of addresses, on the host
        return LEDGER.launch(name)
    if any(isinstance(leaf, Tensor) and not leaf.is_meta for leaf in tree_leaves((args, kwargs))):
        raise RuntimeError(f"{func} cannot read a tensor on the host")
    LEDGER.launch(name := f"{func.namespace}.{name}")
    if name in RESULTS:
        defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
        return RESULTS[name](**defaults | dict(zip(defaults, args, strict=False)) | kwargs)
    return func(*args, **kwargs) if func._schema.returns else None
