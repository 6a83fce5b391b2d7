"""Norms, activations, rope, cache writes and routing."""

from functools import partial

import torch
import torch.nn.functional as F

from runner_graph import call_on_host
from vllm_kernels.operators import check_int32, check_rows, operator


def _norm(out, x, gain, eps):
    out.copy_(F.rms_norm(x.float(), gain.shape, gain.float(), eps))


@operator("_C")
def rms_norm(out, x, gain, eps):
    assert out.dtype == x.dtype == gain.dtype
    assert 2 <= x.dim() <= 4
    assert out.shape == x.shape
    assert out.is_contiguous()
    check_rows(x, aligned=x.shape[-1] * x.itemsize % 16 == 0)
    call_on_host(_norm, out, x, gain, eps)


@operator("_C")
def fused_add_rms_norm(x, residual, gain, eps):
    assert x.dtype == residual.dtype == gain.dtype
    assert x.shape == residual.shape
    assert x.dim() == 2
    assert residual.is_contiguous()
    call_on_host(torch.Tensor.add_, residual, x)
    call_on_host(_norm, x, residual, gain, eps)


def _gate(function, out, x):
    assert out.dtype == x.dtype
    assert out.is_contiguous()
    assert x.is_contiguous()
    call_on_host(lambda out, gate, up: out.copy_(function(gate.float()) * up), out, *x.chunk(2, -1))


@operator("_C")
def silu_and_mul(out, x):
    _gate(F.silu, out, x)


@operator("_C")
def gelu_and_mul(out, x):
    _gate(F.gelu, out, x)


@operator("_C")
def gelu_tanh_and_mul(out, x):
    _gate(partial(F.gelu, approximate="tanh"), out, x)


def _clamped_gate(out, gate, up, limit, alpha, beta):
    gate = gate.float().clamp(max=limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up.float().clamp(-limit, limit) + beta))


@operator("_C")
def relu_squared(out, x):
    assert (out.dtype, out.shape) == (x.dtype, x.shape)
    assert out.is_contiguous()
    assert x.is_contiguous()
    call_on_host(lambda out, x: out.copy_(x.float().relu().square()), out, x)


@operator("_C")
def silu_and_mul_with_clamp(out, x, limit, alpha=1.0, beta=0.0):
    assert out.dtype == x.dtype
    assert out.is_contiguous()
    assert x.is_contiguous()
    call_on_host(_clamped_gate, out, *x.chunk(2, -1), limit, alpha, beta)


def _rope(x, positions, table, is_neox):
    """As a product of complex numbers."""
    size = table.shape[1]
    real, imaginary = (slice(size // 2), slice(size // 2, size)) if is_neox else (slice(0, size, 2), slice(1, size, 2))
    turn = torch.complex(*table[positions, None].float().chunk(2, -1))
    turned = torch.complex(x[..., real].float(), x[..., imaginary].float()) * turn
    x[..., real], x[..., imaginary] = turned.real, turned.imag


def _check_rope(positions, table, *tensors):
    assert positions.dtype == torch.int64
    assert positions.is_contiguous()
    assert table.is_contiguous()
    assert all(len(x) == len(positions) and x.dtype == tensors[0].dtype for x in tensors)
    check_rows(*tensors, aligned=False)


@operator("_C")
def rotary_embedding(positions, query, key, head_size, table, is_neox):
    _check_rope(positions, table, query, key)
    assert table.dtype == query.dtype
    assert query.shape[2] == key.shape[2] == head_size
    assert query.shape[1] % key.shape[1] == 0
    for x in (query, key.as_strided(key.shape, (key.stride(0), query.stride(1), 1))):
        call_on_host(_rope, x, positions, table, is_neox)


def _store(pages, x, slots):
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            pages[divmod(slot, pages.shape[1])] = x[token]


def _check_store(slots, tokens, kind, scale):
    assert (slots.dtype, slots.shape, kind) == (torch.int64, (tokens,), "auto")
    assert (scale.dtype, scale.numel()) == (torch.float32, 1)
    assert slots.is_contiguous()


@operator("_C_cache_ops")
def reshape_and_cache_flash(keys, values, key_pages, value_pages, slots, kind, key_scale, value_scale):
    _check_store(slots, len(keys), kind, key_scale)
    assert key_pages.stride() == value_pages.stride(), "the kernel takes both caches' strides from the keys'"
    for x, pages in ((keys, key_pages), (values, value_pages)):
        assert (x.dtype, x.shape[1:]) == (pages.dtype, key_pages.shape[2:])
        assert x[0].is_contiguous()
        call_on_host(_store, pages, x, slots)


@operator("_C_cache_ops")
def concat_and_cache_mla_rope_fused(positions, query, rope_key, latent, table, is_neox, slots, pages, kind, scale):
    _check_rope(positions, table, query, rope_key, latent)
    _check_store(slots, len(query), kind, scale)
    (_, _, size), (_, rank) = query.shape, latent.shape
    assert rope_key.shape[1:] == table.shape[1:] == (size,)
    assert (pages.dtype, pages.shape[2:], pages.stride(2)) == (latent.dtype, (rank + size,), 1)
    for x in (query, rope_key[:, None]):
        call_on_host(_rope, x, positions, table, is_neox)
    call_on_host(_store, pages[..., :rank], latent, slots)
    call_on_host(_store, pages[..., rank:], rope_key, slots)


def _choose(weights, ids, logits, score, bias, renormalize, scale, groups=1, top_groups=1):
    for token, scores in enumerate(score(logits)):
        biased = (scores if bias is None else scores + bias).tolist()
        members = torch.arange(len(biased)).view(groups, -1).tolist()
        members.sort(key=lambda group: -sum(sorted(biased[expert] for expert in group)[-2:]))
        allowed = [expert for group in members[:top_groups] for expert in group]
        best = sorted(allowed, key=lambda expert: -biased[expert])[: ids.shape[1]]
        ids[token] = torch.tensor(best)
        weights[token] = scores[best] * scale / (scores[best].sum() if renormalize else 1)


def _top_k(weights, ids, unused, logits, score, bias, *rest):
    assert weights.dtype == torch.float32
    assert logits.is_contiguous()
    assert bias is None or (bias.dtype, bias.shape) == (torch.float32, logits.shape[1:])
    check_int32(ids, len(logits), weights.shape[1])
    check_int32(unused, *ids.shape)
    call_on_host(_choose, weights, ids, logits, score, bias, *rest)


@operator("_moe_C")
def topk_softmax(weights, ids, unused, logits, renormalize, bias, is_padding):
    _top_k(weights, ids, unused, logits, partial(torch.softmax, dim=1), bias, renormalize, 1.0)


@operator("_moe_C")
def topk_sigmoid(weights, ids, unused, logits, renormalize, bias, scale, is_padding):
    _top_k(weights, ids, unused, logits, torch.sigmoid, bias, renormalize, scale)


@operator("_moe_C")
def grouped_topk(scores, groups, top_groups, top_k, renormalize, scale, bias, scoring, is_padding=None):
    tokens, experts = scores.shape
    assert experts % groups == 0
    assert top_groups <= groups <= 32
    assert top_k <= min(32, top_groups * experts // groups)
    weights, ids = torch.empty(tokens, top_k, dtype=torch.float32), torch.empty(tokens, top_k, dtype=torch.int32)
    score = [torch.clone, torch.sigmoid][scoring]
    _top_k(weights, ids, ids, scores, score, bias, renormalize, scale, groups, top_groups)
    return weights, ids
