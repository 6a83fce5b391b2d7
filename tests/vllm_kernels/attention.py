"""FlashAttention 2 and 3, and FlashMLA."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from runner_graph import call_on_host
from vllm_kernels.operators import FP8, HALF, capability, check_int32, check_rows, operator, schema


def _named(namespace, name, arguments):
    names = [argument.name for argument in torch._C.parse_schema(schema(namespace, name)).arguments]
    return SimpleNamespace(**dict(zip(names, arguments, strict=True)))


def _attend(query, keys, values, scale, left=-1, right=-1, soft_cap=0.0, slopes=None):
    """The result, and the log-sum-exp as [heads, queries]. The window lies around the bottom right diagonal."""
    keys, values = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(query), len(keys))[:, None]
    if slopes is not None:
        assert slopes.dtype == torch.float32
        scores = scores - slopes[:, None, None] * ahead.abs()
    scores = scores.masked_fill(((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right)), -torch.inf)
    lse = scores.logsumexp(-1)
    lse[lse == -torch.inf] = torch.inf  # as the kernels mark a query without keys
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), values), lse


def _read_pages(pages, row, length):
    blocks = row[: -(-length // pages.shape[1])].long()
    assert len(blocks) * pages.shape[1] >= length, "the block table is too narrow"
    assert ((blocks >= 0) & (blocks < len(pages))).all(), "a block is outside the cache"
    return pages[blocks].flatten(0, 1)[:length]


def _check_flash(q, k, v, out, starts, key_starts, kv_lens, table):
    assert q.dtype == k.dtype == v.dtype in (*HALF, FP8)
    assert out.dtype == (torch.bfloat16 if q.dtype == FP8 else q.dtype)
    check_rows(q, k, v, out)
    (tokens, heads, size), requests = q.shape, len(starts) - 1
    assert requests > 0
    assert size == k.shape[-1] <= 256
    assert size * q.itemsize % 16 == v.shape[-1] * q.itemsize % 16 == heads % k.shape[-2] == 0
    assert k.shape[:-1] == v.shape[:-1]
    assert out.shape == (tokens, heads, v.shape[-1])
    check_int32(starts, requests + 1)
    if table is None:
        check_int32(key_starts, requests + 1)
    else:
        assert k.shape[1] % 16 == 0
        check_int32(kv_lens, requests)
        check_int32(table, requests, table.shape[1])


def _flash(out, lse, q, q_v, k, v, starts, key_starts, kv_lens, table, scales, longest_query, longest_keys, *scoring):
    out.fill_(torch.nan)
    lse.fill_(torch.nan)
    for request, (start, end) in enumerate(pairwise(range(len(q) + 1) if starts is None else starts.tolist())):
        if table is None:
            keys, values = (x[key_starts[request] : key_starts[request + 1]] for x in (k, v))
        else:
            keys, values = (_read_pages(x, table[request], int(kv_lens[request])) for x in (k, v))
        assert end - start <= longest_query, "a query is longer than max_seqlen_q"
        assert len(keys) <= longest_keys, "a request has more keys than max_seqlen_k"
        if scales:
            keys, values = (
                x.float() * by_head[request, :, None] for x, by_head in zip((keys, values), scales, strict=True)
            )
        query = q[start:end]
        if q_v is not None:
            query, keys = torch.cat([query, q_v[start:end]], -1), torch.cat([keys, values], -1)
        out[start:end], lse[:, start:end] = _attend(query, keys, values, *scoring)


def _scoring(call):
    right = 0 if call.is_causal else call.window_size_right
    return call.max_seqlen_q, call.max_seqlen_k, call.softmax_scale, call.window_size_left, right, call.softcap


@operator("_vllm_fa2_C")
def varlen_fwd(*arguments):
    call = _named("_vllm_fa2_C", "varlen_fwd", arguments)
    q, k, v, starts = call.q, call.k, call.v, call.cu_seqlens_q
    keys_at = call.cu_seqlens_k, call.seqused_k, call.block_table
    assert capability() >= 80
    assert k.shape == v.shape
    assert q.dtype in HALF
    _check_flash(q, k, v, call.out, starts, *keys_at)
    if call.max_seqlen_q == 1 and q.shape[1] > k.shape[-2] and call.window_size_left < 0:
        assert len(q) == len(starts) - 1, "for single queries, the kernel reshapes them by request"
        starts = None
    lse = torch.empty(q.shape[1], len(q), dtype=torch.float32)
    call_on_host(_flash, call.out, lse, q, None, k, v, starts, *keys_at, (), *_scoring(call), call.alibi_slopes)
    return [call.out, lse]


@operator("_vllm_fa3_C")
def fwd(*arguments):
    call = _named("_vllm_fa3_C", "fwd", arguments)
    q, k, v, q_v = call.q, call.k, call.v, call.q_v
    tables = call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_k, call.page_table
    assert capability() == 90
    _check_flash(q, k, v, call.out, *tables)
    size, value_size = q.shape[2], v.shape[-1]
    assert size == value_size or (128 < size <= 192 and 96 < value_size <= 128) or (size <= 64 and value_size <= 512)
    assert 1 <= call.num_splits <= 256, "0 would size the splits' buffers as if one request held every query"
    if q_v is not None:
        assert size <= 64
        assert value_size >= 256
        assert (q_v.shape, q_v.dtype) == (call.out.shape, q.dtype)
        check_rows(q_v)
    scales = (call.k_descale, call.v_descale) if q.dtype == FP8 else ()
    assert all((x.dtype, x.shape) == (torch.float32, (len(tables[0]) - 1, k.shape[-2])) for x in scales)
    assert call.q_descale is None, "it is not emulated"
    lse = torch.empty(q.shape[1], len(q), dtype=torch.float32)
    call_on_host(_flash, call.out, lse, q, q_v, k, v, *tables, scales, *_scoring(call))
    return [call.out, lse, torch.empty(0), torch.empty(0)]


def _dense(out, lse, q, pages, kv_lens, table, scheduled_lens, scale, causal):
    assert torch.equal(scheduled_lens, kv_lens), "the schedule was made for other lengths"
    for request, length in enumerate(kv_lens.tolist()):
        keys = _read_pages(pages, table[request], length)
        out[request], lse[request] = _attend(q[request], keys, keys[..., :512], scale, right=0 if causal else -1)


@operator("_flashmla_C")
def dense_decode_fwd(q, pages, value_size, kv_lens, table, scale, causal, schedule, splits, out):
    requests, length, heads, size = q.shape
    assert capability() == 90
    assert q.dtype == pages.dtype == out.dtype in HALF
    assert (size, value_size, *pages.shape[1:]) == (576, 512, 64, 1, 576)
    assert requests > 0
    assert out.shape == (requests, length, heads, 512)
    assert out.is_contiguous()
    check_rows(q, pages)
    check_int32(kv_lens, requests)
    check_int32(table, requests, table.shape[1])
    if schedule is None:  # here a schedule is just the lengths that it was made for
        schedule, splits = kv_lens.clone(), torch.empty(requests + 1, dtype=torch.int32)
    lse = torch.empty(requests, heads, length, dtype=torch.float32)
    call_on_host(_dense, out, lse, q, pages, kv_lens, table, schedule, scale, causal)
    return out, lse, schedule, splits


@operator("_flashmla_extension_C")
def get_mla_decoding_metadata_dense_fp8(kv_lens, queries_per_head, kv_heads):
    check_int32(kv_lens, len(kv_lens))
    return [kv_lens.clone(), torch.empty(len(kv_lens) + 1, dtype=torch.int32)]


def _dense_fp8(out, lse, q, pages, query_scale, key_scale, *rest):
    _dense(out, lse, q.float() * query_scale, pages.float() * key_scale, *rest)


@operator("_flashmla_extension_C")
def fwd_kvcache_mla_fp8(q, pages, value_size, kv_lens, table, scale, causal, schedule, splits, *scales):
    requests, length, heads, size = q.shape
    assert capability() == 90
    assert q.dtype == pages.dtype == FP8
    assert (size, value_size, *pages.shape[1:]) == (576, 512, 64, 1, 576)
    assert all((x.dtype, x.shape) == (torch.float32, (1,)) for x in scales)
    check_rows(q, pages)
    check_int32(kv_lens, requests)
    check_int32(splits, requests + 1)
    check_int32(table, requests, table.shape[1])
    out, lse = q.new_empty(requests, length, heads, 512, dtype=torch.bfloat16), torch.empty(requests, heads, length)
    call_on_host(_dense_fp8, out, lse, q, pages, *scales, kv_lens, table, schedule, scale, causal)
    return [out, lse]


def _sparse(out, lse, q, rows, indices, scale):
    for token, chosen in enumerate(indices[:, 0]):
        keys = rows[chosen[(chosen >= 0) & (chosen < len(rows))]]
        out[token, None], lse[token, :, None] = _attend(q[token, None], keys, keys[..., :512], scale)


@operator("_flashmla_C")
def sparse_prefill_fwd(q, rows, indices, scale, value_size, sink, lengths, out):
    tokens, heads, size = q.shape
    assert heads in {90: (8, 16, 32, 64, 128), 100: (64, 128)}[capability()]
    assert q.dtype == rows.dtype == torch.bfloat16
    assert (size, value_size, *rows.shape[1:]) == (576, 512, 1, 576)
    assert indices.shape[2] % 128 == 0
    assert sink is lengths is out is None, "these are not emulated"
    check_rows(q, rows)
    check_int32(indices, tokens, 1, indices.shape[2])
    out, lse = q.new_empty(tokens, heads, 512), torch.empty(tokens, heads, dtype=torch.float32)
    call_on_host(_sparse, out, lse, q, rows, indices, scale)
    return [out, torch.empty_like(lse), lse]
