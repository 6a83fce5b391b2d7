"""Norms, rope and gated activations."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _custom_ops as ops

from runner_backends.cuda.vllm_adapter.conditions import is_aligned
from runner_strategies import Activation, Backend, Norm, Rotary

GATED = {Activation.SILU: "silu_and_mul", Activation.GELU: "gelu_and_mul", Activation.GELU_TANH: "gelu_tanh_and_mul"}


def add_kernels(backend: Backend) -> None:
    """These run on every GPU."""
    backend.add_kernel(Backend.normalize, _layer_norm, when=_is_centred)
    backend.add_kernel(Backend.normalize, _rms_norm, when=_is_rms)
    backend.add_kernel(Backend.add_normalize, _add_rms_norm, when=_takes_sum)
    backend.add_kernel(Backend.rotate_pair, _rotate_pair, when=_takes_pair)
    backend.add_kernel(Backend.activate, _activate, when=_is_gated)


def _is_centred(norm: Norm) -> bool:
    return norm.centred


def _layer_norm(backend: Backend, x: Tensor, norm: Norm) -> Tensor:
    return F.layer_norm(x.float(), x.shape[-1:], norm.gain, norm.bias, norm.eps).to(x.dtype)


def _is_rms(x: Tensor, norm: Norm) -> bool:
    return not norm.centred and x.numel() > 0


def _rms_norm(backend: Backend, x: Tensor, norm: Norm) -> Tensor:
    rows = x if x.dim() in (2, 3) else x.reshape(-1, x.shape[-1])
    out = backend.empty(*rows.shape, dtype=x.dtype)
    if not is_aligned(rows):
        rows = rows.clone(memory_format=torch.contiguous_format)
    ops.rms_norm(out, rows, norm.gain_in(x.dtype), float(norm.eps))
    return _biased(out.view(x.shape), norm)


def _biased(out: Tensor, norm: Norm) -> Tensor:
    """vLLM's norms have no bias. A checkpoint that shifts outliers away has one."""
    return out if norm.bias is None else out.add_(norm.bias)


def _takes_sum(x: Tensor, residual: Tensor, norm: Norm) -> bool:
    return _is_rms(x, norm) and x.dtype == residual.dtype


def _add_rms_norm(backend: Backend, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """vLLM's fused kernel works in place. Where it may not, a sum and a norm cost less than copying its operands."""
    are_apart = x.untyped_storage() is not residual.untyped_storage()
    if not (norm.in_place and are_apart and x.is_contiguous() and residual.is_contiguous()):
        summed = x + residual
        return _rms_norm(backend, summed, norm), summed
    size = x.shape[-1]
    ops.fused_add_rms_norm(x.view(-1, size), residual.view(-1, size), norm.gain_in(x.dtype), float(norm.eps))
    return _biased(x, norm), residual


def _takes_pair(query: Tensor, key: Tensor, rotary: Rotary) -> bool:
    """The kernel steps through the key's heads with the query's stride."""
    return (
        len(query) > 0
        and query.dtype == key.dtype == rotary.table.dtype
        and query.shape[2] == key.shape[2]
        and query.shape[1] % key.shape[1] == 0
        and (key.shape[1] == 1 or key.stride(1) == query.stride(1))
        and rotary.table.is_contiguous()
    )


def _rotate_pair(backend: Backend, query: Tensor, key: Tensor, positions: Tensor, rotary: Rotary) -> None:
    ops.rotary_embedding(positions.long(), query, key, query.shape[2], rotary.table, not rotary.interleaved)


def _is_gated(gated: bool) -> bool:
    return gated


def _activate(backend: Backend, x: Tensor, activation: Activation, gated: bool) -> Tensor:
    out = backend.empty(*x.shape[:-1], x.shape[-1] // 2, dtype=x.dtype)
    getattr(torch.ops._C, GATED[activation])(out.flatten(0, -2), x.flatten(0, -2).contiguous())
    return out
