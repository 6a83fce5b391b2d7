"""CPU kernels behind the real schemas. A kernel takes only the arguments that it emulates."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend import attention
from ascend.attention import HALVES, dense
from ascend.runtime import Device
from ascend.wheel import KEPT

TORCH_TYPES = {5: torch.float16, 15: torch.bfloat16}  # as the schemas' `int? output_dtype` numbers them


def npu_rms_norm(input, gamma, epsilon=1e-6):
    assert input.dtype == gamma.dtype
    scale = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * scale * gamma).to(input.dtype), scale


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_swiglu(input, dim=-1):
    gate, up = input.float().chunk(2, dim)
    return (F.silu(gate) * up).to(input.dtype)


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


def product(x, matrix):
    return (x.float() @ matrix.float()).to(x.dtype)


def npu_mla_prolog_v3(
    token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, rope_cos,
    kv_cache, kr_cache, *, cache_index, rmsnorm_epsilon_cq=1e-5, rmsnorm_epsilon_ckv=1e-5, cache_mode="PA_BSND",
    query_norm_flag=False,
):  # fmt: skip
    dense(token_x, weight_uk, rope_sin, rope_cos)
    assert token_x.dtype == weight_dq.dtype == rope_sin.dtype == rmsnorm_gamma_cq.dtype == torch.bfloat16
    in_nz = [weight.data_ptr() in Device.current.nz for weight in (weight_dq, weight_uq_qr, weight_dkv_kr, weight_uk)]
    assert in_nz == [True, True, True, False]
    assert weight_dq.shape[0] in (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
    assert weight_dq.shape[1] in (1536, 2048)
    assert (weight_uk.shape[1:], cache_index.dtype, query_norm_flag) == ((128, 512), torch.int64, True)

    def rope(x):
        return rotate_halves(torch.cat([x[..., ::2], x[..., 1::2]], -1), rope_cos[:, None], rope_sin[:, None])

    source = npu_rms_norm(product(token_x, weight_dq), rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0]
    plain, query_rope = product(source, weight_uq_qr).unflatten(1, (-1, 192)).split([128, 64], 2)
    latent, key_rope = product(token_x, weight_dkv_kr)[:, None].split([512, 64], 2)
    latent = npu_rms_norm(latent, rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0]
    for cache, rows in ((kv_cache, latent), (kr_cache, rope(key_rope))):
        nz = cache_mode == "PA_NZ"
        attention.store(cache.view(len(cache), -1, cache.shape[1], 16) if nz else cache, rows, cache_index, nz)
    query = product(plain.transpose(0, 1), weight_uk).transpose(0, 1).contiguous()
    return query, rope(query_rope), torch.empty(0), source, torch.empty(0)


def npu_format_cast(input, acl_format):
    assert (acl_format, Device.current.config.allow_internal_format) == (29, True)
    assert input.dtype in (*HALVES, torch.int8)
    KEPT.append(cast := input.clone())  # so that no other tensor gets its address
    Device.current.nz.add(cast.data_ptr())
    return cast


def npu_dynamic_quant(input):
    assert input.dtype in HALVES
    scale = input.float().abs().amax(-1) / 127
    return (input / scale[..., None]).nan_to_num(0).round().to(torch.int8), scale


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale, output_dtype):
    assert (x1.dtype, x2.dtype, scale.dim(), pertoken_scale.dtype) == (torch.int8, torch.int8, 1, torch.float32)
    assert max(x1.shape[-1], x2.shape[-1]) <= 65535
    return (x1.float() @ x2.float() * scale * pertoken_scale[:, None]).to(TORCH_TYPES[output_dtype])


def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, routed_scaling_factor=1.0
):
    assert (norm_type, x.shape[1] % group_count) == (1, 0)
    assert x.shape[1] // group_count > 2
    assert k <= x.shape[1] // group_count * k_group
    scores = x.sigmoid()
    grouped = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    best_groups = grouped.topk(1 + group_select_mode).values.sum(-1).topk(k_group).indices
    kept = torch.zeros(grouped.shape[:2], dtype=torch.bool).scatter(1, best_groups, True)
    ids = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1).topk(k).indices
    chosen = scores.gather(1, ids)
    return chosen / (chosen.sum(1, keepdim=True) + 1e-20) * routed_scaling_factor, ids.int(), scores


def npu_moe_init_routing_v2(
    x, expert_idx, *, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    assert (expert_idx.dtype, active_num, expert_tokens_num_type) == (torch.int32, expert_idx.numel(), 1)
    assert 0 <= expert_idx.min() <= expert_idx.max() < expert_num
    (first, end), flat = active_expert_range, expert_idx.flatten()
    order = flat.argsort(stable=True)
    order = order[(flat[order] >= first) & (flat[order] < end)]
    rows, places = x.new_full((active_num, x.shape[1]), torch.nan), torch.full_like(flat, -1)
    rows[: len(order)], places[order] = x[order // expert_idx.shape[1]], torch.arange(len(order)).int()
    return rows, places, flat.bincount(minlength=end)[first:end], torch.empty(active_num)


def npu_grouped_matmul(
    x, weight, *, group_list, split_item, group_type, group_list_type, output_dtype, scale=None, per_token_scale=None
):
    assert (split_item, group_type, group_list_type, group_list.dtype) == (2, 0, 1, torch.int64)
    (x,), (weight,), dtype = x, weight, TORCH_TYPES[output_dtype]
    assert x.dtype == weight.dtype
    assert (scale is None) == (x.dtype != torch.int8)
    out, start = torch.full((len(x), weight.shape[2]), torch.nan), 0
    for expert, count in enumerate(group_list.tolist()):
        rows, start = slice(start, start + count), start + count
        out[rows] = x[rows].float() @ weight[expert].float()
        if scale is not None:
            assert scale[0].dtype == (torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
            out[rows] *= scale[0][expert] * per_token_scale[0][rows, None]
    return [out.to(dtype)]


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    assert sorted_indices.min() >= 0
    rows = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    return (rows * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def _attention_into(*operands, out, workspace=None, **settings):
    device = Device.current
    if task := device.updating:
        device.updating, before = None, task.call
        task.call = partial(_attention_into, *operands, out=out, workspace=workspace, **settings)
        task.addresses = getattr(task, "addresses", _addresses(before.args[2:]))
        assert _addresses((operands, settings, out, workspace)) == task.addresses, "an update may change only lists"
        device.workspaces.add(workspace.data_ptr())
        return tuple(out)
    route = "latent" if "query_rope" in settings else "gqa"
    device.calls[f"{route}, {settings['input_layout']}" + ", lse" * settings.get("softmax_lse_flag", False)] += 1
    for fixed, fresh in zip(out, attention.fused_infer_attention(*operands, **settings), strict=True):
        assert (fixed.shape, fixed.dtype) == (fresh.shape, fresh.dtype)
        fixed.copy_(fresh)
    return tuple(out)


def _addresses(tree):
    return sorted(leaf.data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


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


OUR_SHAPE_RULES = {  # the wheel has none for these
    "npu_fused_infer_attention_score.out": lambda *_, out, **__: tuple(out),
    "_npu_fused_infer_attention_score_get_max_workspace": _workspace,
    "npu_gather_pa_kv_cache": lambda *_, **__: None,
    "npu_format_cast": lambda input, *_: input.clone(),
}


def implement(device):
    KEPT.append(library := torch.library.Library("npu", "IMPL"))
    kernels = {name: kernel for name, kernel in (vars(attention) | globals()).items() if name.startswith("npu_")}
    kernels["npu_fused_infer_attention_score"] = attention.fused_infer_attention
    for name, kernel in kernels.items():
        library.impl(name, partial(_checked, device, name, kernel), "CPU")
    library.impl("npu_fused_infer_attention_score.out", _attention_into, "CPU")
    library.impl("_npu_fused_infer_attention_score_get_max_workspace", _workspace, "CPU")
    for name, rule in OUR_SHAPE_RULES.items():
        library.impl(name, rule, "Meta")
