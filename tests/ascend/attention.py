"""The attention and cache operators, as their documentation describes them, with its limits as assertions."""

from itertools import pairwise

import torch
import torch.nn.functional as F

HALVES = torch.float16, torch.bfloat16


def dense(*tensors):
    assert all(tensor is None or tensor.is_contiguous() for tensor in tensors), "strided operands are not supported"


def by_slot(cache, heads):
    """[blocks * block size, heads, size], from ND or from NZ."""
    if cache.dim() == 5:
        cache = cache.permute(0, 3, 1, 2, 4)
    return cache.reshape(cache.shape[0] * cache.shape[1], heads, -1)


def slots_of(blocks, block_size, positions):
    assert blocks.dtype == torch.int32
    assert not len(positions) or blocks[positions // block_size].min() >= 0
    return blocks[positions // block_size] * block_size + positions % block_size


def requests_of(ends, lengths, tokens):
    ends = [0, *map(int, ends)]
    assert ends == sorted(ends), "query lengths are cumulative"
    assert ends[-1] == tokens, "every token must be in a request"
    assert len(lengths) == len(ends) - 1 <= 4096
    return [(index, slice(*ends[index : index + 2]), int(length)) for index, length in enumerate(lengths)]


def softmax_attention(query, keys, values, scale, hidden):
    group = query.shape[1] // keys.shape[1]
    keys, values = (x.float().repeat_interleave(group, 1) for x in (keys, values))
    scores = (torch.einsum("thd,shd->ths", query.float(), keys) * scale).masked_fill(hidden[:, None], -torch.inf)
    return torch.einsum("ths,shd->thd", scores.softmax(-1).nan_to_num(0), values), scores.logsumexp(-1)


def check_lengths(
    query, key, *, actual_seq_lengths_kv, actual_seq_lengths=None, block_table=None, query_rope=None, **rest
):
    if key.dtype == torch.int8:  # each token is a request
        assert len(query) == len(block_table) == len(actual_seq_lengths_kv)
        assert 1 <= min(actual_seq_lengths_kv) <= max(actual_seq_lengths_kv) <= 262144
        return
    counts = [end - start for start, end in pairwise([0, *actual_seq_lengths])]
    assert min(counts) > 0, "an empty query stops CANN from dividing a long context between its cores"
    assert query_rope is None or max(counts) <= 16, "a latent query has at most 16 tokens"
    if block_table is None:
        return
    assert len(block_table) == len(counts)
    assert min(actual_seq_lengths_kv) >= 1
    if rest.get("sparse_mode"):
        assert all(count <= length for count, length in zip(counts, actual_seq_lengths_kv, strict=True))
    # The documentation asks for the sum. Pieces of one query share blocks, as requests with a common prefix do.
    blocks = [-(-length // 128) for length in actual_seq_lengths_kv]
    are_pieces = query_rope is not None or rest.get("softmax_lse_flag")
    assert len(key) >= (max if are_pieces else sum)(blocks), "the cache has too few blocks for these requests"


def _antiquantized(cache, scale, offset, query, heads):
    """[slots, heads, size] in the query's type. The offset is added."""
    assert (cache.dtype, cache.dim(), cache.shape[1]) == (torch.int8, 3, 128)
    assert cache.numel() < 2**31
    for factor in (scale, offset):
        assert factor is None or (factor.dtype, factor.shape) == (query.dtype, (1, heads, 1, query.shape[3]))
    values = by_slot(cache, heads).float() + (0 if offset is None else offset[:, :, 0])
    return (values * scale[:, :, 0]).to(query.dtype)


def _int8_attention(
    query, key, value, *, actual_seq_lengths_kv, input_layout, block_table, block_size, key_antiquant_scale,
    value_antiquant_scale, key_antiquant_offset=None, value_antiquant_offset=None, num_heads=1, num_key_value_heads=0,
    scale=1.0, softmax_lse_flag=False,
):  # fmt: skip
    """With a scale for each channel. Only the decode kernel reads a paged int8 cache, and it has no mask or window."""
    check_lengths(query, key, actual_seq_lengths_kv=actual_seq_lengths_kv, block_table=block_table)
    dense(query, key, value, block_table, key_antiquant_scale, value_antiquant_scale)
    kv_heads = num_key_value_heads or num_heads
    assert (input_layout, query.shape[1:3], query.shape[3] % 32, block_size) == ("BNSD", (num_heads, 1), 0, 128)
    assert query.dtype in HALVES
    assert num_heads // kv_heads <= 64
    assert (key_antiquant_offset is None) == (value_antiquant_offset is None)
    key = _antiquantized(key, key_antiquant_scale, key_antiquant_offset, query, kv_heads)
    value = _antiquantized(value, value_antiquant_scale, value_antiquant_offset, query, kv_heads)
    parts = []
    for token, blocks, length in zip(query.transpose(1, 2), block_table, actual_seq_lengths_kv, strict=True):
        slots, nothing = slots_of(blocks, block_size, torch.arange(length)), torch.zeros(1, length, dtype=torch.bool)
        parts.append(softmax_attention(token, key[slots], value[slots], scale, nothing))
    out, lse = map(torch.cat, zip(*parts, strict=True))
    return out[:, :, None].to(query.dtype), lse[..., None, None] if softmax_lse_flag else torch.zeros(1)


def fused_infer_attention(query, key, value, **settings):
    return (_int8_attention if key.dtype == torch.int8 else _float_attention)(query, key, value, **settings)


def _float_attention(
    query, key, value, *, actual_seq_lengths, actual_seq_lengths_kv, input_layout, num_heads=1, num_key_value_heads=0,
    scale=1.0, atten_mask=None, sparse_mode=0, block_table=None, block_size=0, query_rope=None, key_rope=None,
    softmax_lse_flag=False, pre_tokens=2**31 - 1, next_tokens=2**31 - 1,
):  # fmt: skip
    lengths = {"actual_seq_lengths": actual_seq_lengths, "actual_seq_lengths_kv": actual_seq_lengths_kv}
    others = {"sparse_mode": sparse_mode, "softmax_lse_flag": softmax_lse_flag}
    check_lengths(query, key, **lengths, block_table=block_table, query_rope=query_rope, **others)
    dense(query, key, value, query_rope, key_rope, atten_mask, block_table)
    kv_heads, paged = num_key_value_heads or num_heads, block_table is not None
    assert query.dtype in HALVES
    assert key.dtype == value.dtype == query.dtype
    assert query.shape[1] == num_heads
    if paged:
        assert block_size == 128 == key.shape[3 if key.dim() == 5 else 1]
        key, value = by_slot(key, kv_heads), by_slot(value, kv_heads)
    if query_rope is None:
        assert input_layout == "TND"
        # The documentation lists only 128 and 192. CANN's source takes these, and vllm-ascend relies on that.
        assert (query.shape[2], value.shape[2]) in [(192, 128), *((size, size) for size in range(16, 257, 16))]
        assert num_heads // kv_heads <= 64
    else:
        assert input_layout in ("TND", "TND_NTD")
        assert (query.shape[2], query_rope.shape[2], kv_heads) == (512, 64, 1)
        assert num_heads in [2**n for n in range(8)]
        query, key = torch.cat([query, query_rope], 2), torch.cat([key, by_slot(key_rope, 1)], 2)
    assert sparse_mode in (0, 3, 4)
    assert (atten_mask is None) == (sparse_mode == 0)
    assert atten_mask is None or (atten_mask.shape, atten_mask[1, :3].tolist()) == ((2048, 2048), [0, 0, 1])

    out, lse = torch.zeros(*query.shape[:2], value.shape[2]), torch.zeros(query.shape[:2])
    before = 0
    for index, tokens, length in requests_of(actual_seq_lengths, actual_seq_lengths_kv, len(query)):
        slots = (
            slots_of(block_table[index], block_size, torch.arange(length)) if paged else torch.arange(before, length)
        )
        before, count = length, tokens.stop - tokens.start
        ahead = torch.arange(len(slots)) - torch.arange(len(slots) - count, len(slots))[:, None]
        outside_band = (ahead > next_tokens) | (ahead < -pre_tokens)
        hidden = outside_band if sparse_mode == 4 else (ahead > 0) & (sparse_mode == 3)
        out[tokens], lse[tokens] = softmax_attention(query[tokens], key[slots], value[slots], scale, hidden)
    out = out.transpose(0, 1).contiguous() if input_layout == "TND_NTD" else out
    return out.to(query.dtype), lse[..., None] if softmax_lse_flag else torch.zeros(1)


def npu_attention_update(lse, local_out, update_type):
    assert 1 <= len(lse) == len(local_out) <= 16
    assert (lse[0].dtype, lse[0].dim(), local_out[0].dim(), update_type) == (torch.float32, 1, 2, 1)
    assert local_out[0].shape[1] % 8 == 0
    assert local_out[0].shape[1] <= 512
    shares = torch.stack(lse).softmax(0)[..., None]
    return (torch.stack(local_out) * shares).sum(0), torch.stack(lse).logsumexp(0)


def store(cache, rows, slots, nz):
    assert slots.dtype in (torch.int32, torch.int64)
    assert slots.min() >= 0, "slots must not be negative"
    dense(cache)
    if nz:
        assert (cache.dim(), cache.shape[3]) == (4, 16)
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = rows.reshape(len(rows), -1, 16)
    else:
        cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    dense(key, value)
    assert key.dtype == value.dtype == key_cache.dtype
    assert cache_mode in ("Norm", "PA_NZ")
    store(key_cache, key, slot_mapping, cache_mode == "PA_NZ")
    store(value_cache, value, slot_mapping, cache_mode == "PA_NZ")


def npu_scatter_nd_update_(input, indices, updates):
    assert indices.min() >= 0
    assert input.dtype == updates.dtype
    assert input.dtype in (*HALVES, torch.float32, torch.bool, torch.int64, torch.int8)
    return input.index_put_(tuple(indices.T), updates)


def npu_gather_pa_kv_cache(key_cache, value_cache, block_tables, seq_lens, key, value, *, seq_offset):
    assert seq_lens.dtype == seq_offset.dtype == torch.int32
    runs = zip(block_tables, seq_offset, seq_lens, strict=True)
    slots = torch.cat([slots_of(blocks, key_cache.shape[1], torch.arange(at, at + n)) for blocks, at, n in runs])
    key.copy_(key_cache.flatten(0, 1)[slots])
    value.copy_(value_cache.flatten(0, 1)[slots])


def npu_lightning_indexer(
    query, key, weights, *, actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key,
    sparse_count=2048,
):  # fmt: skip
    dense(query, weights)
    assert (layout_query, layout_key, query.shape[2], key.shape[2:]) == ("TND", "PA_BSND", 128, (1, 128))
    assert query.dtype in HALVES
    assert query.shape[1] <= 64
    assert 1 <= sparse_count <= 2048
    assert actual_seq_lengths_query.dtype == actual_seq_lengths_key.dtype == torch.int32
    out = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    for index, tokens, length in requests_of(actual_seq_lengths_query, actual_seq_lengths_key, len(query)):
        keys = key.flatten(0, 2)[slots_of(block_table[index], key.shape[1], torch.arange(length))].float()
        for token in range(tokens.start, tokens.stop):
            seen = keys[: max(length - (tokens.stop - 1 - token), 0)]
            best = (weights[token].float() @ F.relu(query[token].float() @ seen.T)).argsort(descending=True)
            out[token, 0, : len(best)] = best[:sparse_count]
    return out, query.new_empty(0)


def npu_sparse_flash_attention(
    query, key, value, sparse_indices, scale_value, *, block_table, actual_seq_lengths_query, actual_seq_lengths_kv,
    query_rope, key_rope, layout_query, layout_kv, attention_mode=0,
):  # fmt: skip
    dense(query, sparse_indices, query_rope)
    assert (layout_query, layout_kv, attention_mode, sparse_indices.dtype) == ("TND", "PA_BSND", 2, torch.int32)
    assert (query.shape[2], key.shape[2:], key_rope.shape[2:]) == (512, (1, 512), (1, 64))
    assert query.dtype in HALVES
    assert actual_seq_lengths_query.dtype == actual_seq_lengths_kv.dtype == torch.int32
    out, query = torch.zeros_like(query), torch.cat([query, query_rope], 2)
    for index, tokens, length in requests_of(actual_seq_lengths_query, actual_seq_lengths_kv, len(query)):
        for token in range(tokens.start, tokens.stop):
            chosen = sparse_indices[token, 0][: int((sparse_indices[token] >= 0).sum())].long()
            assert ((chosen >= 0) & (chosen <= length - (tokens.stop - token))).all(), "valid indices come first"
            slots = slots_of(block_table[index], key.shape[1], chosen)
            keys = torch.cat([key.flatten(0, 1)[slots], key_rope.flatten(0, 1)[slots]], 2)
            nothing = torch.zeros(1, len(slots), dtype=torch.bool)
            out[token] = softmax_attention(query[token, None], keys, value.flatten(0, 1)[slots], scale_value, nothing)[
                0
            ]
    return out, torch.empty(0), torch.empty(0)
