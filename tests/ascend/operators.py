"""CPU kernels behind the real schemas. A kernel takes only the arguments that it emulates."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend import attention, formats, mc2, products, recurrence, sampling
from ascend.attention import HALVES, dense
from ascend.runtime import Device
from ascend.wheel import KEPT
from runner_backends.npu import NpuBackend


def npu_rms_norm(input, gamma, epsilon=1e-6):
    assert gamma.dtype in (input.dtype, torch.float32)
    assert 2 <= input.dim() <= 8
    scale = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * scale * gamma).to(input.dtype), scale


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.dtype == x2.dtype == gamma.dtype
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_geglu(input, dim=-1, approximate=1, activate_left=False):
    left, right = input.float().chunk(2, dim)
    gate = F.gelu(left if activate_left else right, approximate=("none", "tanh")[approximate])
    return (gate * (right if activate_left else left)).to(input.dtype), gate.to(input.dtype)


def npu_swiglu(input, dim=-1):
    gate, up = input.float().chunk(2, dim)
    return (F.silu(gate) * up).to(input.dtype)


def npu_clipped_swiglu(x, *, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    dense(x)
    gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    gate, up = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
    return (gate * torch.sigmoid(alpha * gate) * (up + bias)).to(x.dtype)


def rotate_halves(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return (x * cos.float() + torch.cat([-second, first], -1) * sin).to(x.dtype)


def npu_mrope(positions, query, key, cos_sin_cache, head_size):
    size = cos_sin_cache.shape[1]
    assert query.dtype == key.dtype == cos_sin_cache.dtype
    assert (size % 32, head_size % 32, query.dim(), key.dim()) == (0, 0, 2, 2)
    cos, sin = (half.repeat(1, 2)[:, None] for half in cos_sin_cache[positions].chunk(2, 1))
    heads = (x.unflatten(1, (-1, head_size)) for x in (query, key))
    return tuple(torch.cat([rotate_halves(x[..., :size], cos, sin), x[..., size:]], 2).flatten(1) for x in heads)


def npu_interleave_rope(x, cos, sin):
    dense(x, cos, sin)
    assert x.dtype in HALVES
    assert x.dtype == cos.dtype == sin.dtype
    assert x.shape[3] == 64
    assert cos.shape == sin.shape == (len(x), 1, x.shape[2], 64)
    return rotate_halves(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def _store_latents(entries, gamma, epsilon, cos, sin, index, latent_cache, rope_cache, nz):
    """[T, 1, 1, 576] is normalised, rotated and cached."""
    assert (index.dtype, latent_cache.shape[2:], rope_cache.shape[2:]) == (torch.int64, (1, 512), (1, 64))
    assert entries.dtype == gamma.dtype == latent_cache.dtype == rope_cache.dtype
    latent, rope = entries.split([512, 64], 3)
    results = npu_interleave_rope(rope.contiguous(), cos, sin), npu_rms_norm(latent, gamma, epsilon)[0]
    for cache, rows in zip((rope_cache, latent_cache), results, strict=True):
        attention.store(cache.view(len(cache), -1, cache.shape[1], 16) if nz else cache, rows[:, 0], index, nz)
    return results


def npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon=1e-5, cache_mode="Norm"):
    """The documentation also asks for a block for each token here. vllm-ascend does not keep to that."""
    dense(kv)
    assert cache_mode in ("PA", "PA_NZ")
    assert kv.shape[1:] == (1, 1, 576)
    nz = cache_mode == "PA_NZ"
    return k_cache, ckv_cache, *_store_latents(kv, gamma, epsilon, cos, sin, index, ckv_cache, k_cache, nz)


def _product(x, row_scales, matrix, scales):
    assert x.dtype == matrix.dtype
    assert (row_scales is not None) == (scales is not None) == (x.dtype == torch.int8)
    if scales is None:
        return (x.float() @ matrix.float()).bfloat16()
    dense(row_scales, scales)
    assert row_scales.dtype == scales.dtype == torch.float32
    assert (row_scales.shape, scales.shape) == ((len(x), 1), (1, matrix.shape[1]))
    return (x.float() @ matrix.float() * row_scales * scales).bfloat16()


def npu_mla_prolog_v3(
    token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, rope_cos,
    kv_cache, kr_cache, *, cache_index, dequant_scale_x=None, dequant_scale_w_dq=None, dequant_scale_w_uq_qr=None,
    dequant_scale_w_dkv_kr=None, rmsnorm_epsilon_cq=1e-5, rmsnorm_epsilon_ckv=1e-5, cache_mode="PA_BSND",
    query_norm_flag=False, weight_quant_mode=0,
):  # fmt: skip
    dense(token_x, weight_uk, rope_sin, rope_cos)
    half, byte = torch.bfloat16, torch.int8
    assert (token_x.dtype, weight_uq_qr.dtype) == ((half, half), (half, byte), (byte, byte))[weight_quant_mode]
    assert weight_uk.dtype == rope_sin.dtype == rmsnorm_gamma_cq.dtype == kv_cache.dtype == half
    assert list(map(formats.is_nz, (weight_dq, weight_uq_qr, weight_dkv_kr, weight_uk))) == [True, True, True, False]
    assert weight_dq.shape[0] in (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
    assert weight_dq.shape[1] in (1536, 2048)
    assert len(weight_uk) in [2**n for n in range(8)]
    assert weight_uk.shape[1:] in ((128, 512), (192, 512))
    assert cache_mode in ("PA_BSND", "PA_NZ")
    assert query_norm_flag
    cos, sin, nz = rope_cos[:, None, None], rope_sin[:, None, None], cache_mode == "PA_NZ"

    entries = _product(token_x, dequant_scale_x, weight_dkv_kr, dequant_scale_w_dkv_kr)[:, None, None]
    _store_latents(entries, rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv, cos, sin, cache_index, kv_cache, kr_cache, nz)
    low_rank = _product(token_x, dequant_scale_x, weight_dq, dequant_scale_w_dq)
    source, scales = npu_rms_norm(low_rank, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0], None
    if weight_quant_mode:
        source, scales = products.quantize(source)
        scales = scales[:, None]
    heads = _product(source, scales, weight_uq_qr, dequant_scale_w_uq_qr).unflatten(1, (len(weight_uk), -1))
    query = _product(heads[..., :-64].transpose(0, 1), None, weight_uk, None).transpose(0, 1).contiguous()
    rope = npu_interleave_rope(heads[:, :, None, -64:].contiguous(), cos, sin)[:, :, 0]
    return query, rope, torch.empty(0), source, torch.empty(0) if scales is None else scales


def _attention_into(*operands, out, workspace=None, **settings):
    device = Device.current
    if task := device.updating:
        device.updating, before = None, task.call
        task.call = partial(_attention_into, *operands, out=out, workspace=workspace, **settings)
        task.addresses = getattr(task, "addresses", _addresses(before.args[2:]))
        assert _addresses((operands, settings, out, workspace)) <= task.addresses, "an update may bring no new tensor"
        device.workspaces.add(workspace.data_ptr())
        return tuple(out)
    route = "latent" if "query_rope" in settings else "int8" if "key_antiquant_scale" in settings else "gqa"
    device.calls[f"{route}, {settings['input_layout']}" + ", lse" * settings.get("softmax_lse_flag", False)] += 1
    device.calls[f"sparse_mode {settings.get('sparse_mode', 0)}"] += 1
    for fixed, fresh in zip(out, attention.fused_infer_attention(*operands, **settings), strict=True):
        assert (fixed.shape, fixed.dtype) == (fresh.shape, fresh.dtype)
        fixed.copy_(fresh)
    return tuple(out)


def _addresses(tree):
    return {leaf.data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def _checked(device, name, kernel, *arguments, **keywords):
    """The kernel's results must have the shapes that the wheel's own rule gives."""
    device.calls[name] += 1
    results = kernel(*arguments, **keywords)
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{name}", "Meta") and name not in OUR_SHAPE_RULES:
        arguments, keywords = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (arguments, keywords))
        shapes = getattr(torch.ops.npu, name)(*arguments, **keywords)
        for ours, theirs in zip(tree_leaves(results), tree_leaves(shapes), strict=True):
            if ours is not None and ours.numel():
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
    return results


def _workspace(query, *_, **__):
    return query.new_empty(query.numel(), dtype=torch.uint8)


def _recorded_attention(query, key, value, *, out, **settings):
    """A capture runs no kernel, but the operator checks its lengths all the same."""
    attention.check_lengths(query, key, **settings)
    return tuple(out)


def _written_in_place(kv, gamma, cos, sin, index, k_cache, ckv_cache, **_):
    return k_cache, ckv_cache, torch.empty_like(kv[..., 512:]), torch.empty_like(kv[..., :512])


OUR_SHAPE_RULES = {  # the wheel has none for these, but for the first, where it hides that the caches are written
    "npu_kv_rmsnorm_rope_cache": _written_in_place,
    "npu_fused_infer_attention_score.out": _recorded_attention,
    "_npu_fused_infer_attention_score_get_max_workspace": _workspace,
    "npu_gather_pa_kv_cache": lambda *_, **__: None,
    "npu_top_k_top_p": lambda logits, p=None, k=None: torch.empty_like(logits),  # the wheel's lacks the defaults
    "npu_format_cast": lambda input, *_: input.clone(),
}


def implement(device):
    KEPT.append(library := torch.library.Library("npu", "IMPL"))
    NpuBackend.device_type = "cpu"
    NpuBackend.pack, torch.mm = formats.noting_allocations(NpuBackend.pack), formats.checking_nz(torch.mm)
    mc2.name_groups()
    members = vars(attention) | vars(formats) | vars(mc2) | vars(products) | vars(recurrence) | vars(sampling)
    members |= globals()
    kernels = {name: kernel for name, kernel in members.items() if name.startswith("npu_")}
    kernels["npu_fused_infer_attention_score"] = attention.fused_infer_attention
    for name, kernel in kernels.items():
        library.impl(name, partial(_checked, device, name, kernel), "CPU")
    library.impl("npu_fused_infer_attention_score.out", _attention_into, "CPU")
    library.impl("_npu_fused_infer_attention_score_get_max_workspace", _workspace, "CPU")
    for name, rule in OUR_SHAPE_RULES.items():
        library.impl(name, rule, "Meta", allow_override=True)
