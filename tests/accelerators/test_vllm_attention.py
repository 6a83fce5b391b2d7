"""Attention through vLLM's kernels, which are emulated, against the reference backend."""

from functools import partial

import pytest
import torch
from attrs import evolve
from vllm.forward_context import ForwardContext, override_forward_context

from runner_backends.reference import ReferenceBackend
from runner_graph.buffers import copy_into, map_tensors
from runner_strategies import Lengths, Scoring
from support import operands
from support.operands import randn
from vllm_kernels import emulated_gpu, with_vllm

REFERENCE = ReferenceBackend(None)
SCORING = Scoring(scale=0.06)
FA2, FA3, DENSE, SPARSE, TRITON = "varlen_fwd", "fwd", "dense_decode_fwd", "sparse_prefill_fwd", None
DECODE, DRAFTS, MIXED = [(1, 70), (1, 0), (1, 63)], [(2, 70), (1, 3), (2, 63)], [(1, 70), (19, 0), (30, 50)]
GQA, LATENT = {"heads": 4, "kv_heads": 2, "sizes": (64, 64)}, {"heads": 16, "kv_heads": 1, "sizes": (576, 512)}


def batch(requests, heads, kv_heads, sizes, *, block=64, dtype=torch.bfloat16, bound=True, padding=(2, 1)):
    """A query, a cache and its sequences, padded by some tokens and requests as for a graph."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operands, "BLOCK", block)
        cache, sequences = operands.paged(
            REFERENCE,
            requests + [(0, 0)] * padding[1],
            *(kv_heads, *sizes),
            dtype=dtype,
            padding=padding[0],
            latent=sizes == LATENT["sizes"],
        )
    columns = torch.arange(sequences.block_table.shape[1])
    sequences.block_table[columns * block >= sequences.kv_lens.device[:, None]] = -1
    sequences.query_starts.longest_run = max(new for new, _ in requests) if bound else None
    return randn(len(sequences.slots), heads, sizes[0], dtype=dtype), cache, sequences


def with_visible(sequences):
    """As under decode context parallelism. The first token sees no key."""
    lens = sequences.kv_lens.device.repeat_interleave(sequences.query_starts.device.diff())
    visible = torch.full_like(sequences.slots, 5)
    visible[: len(lens)] = (lens - torch.arange(len(lens)) % 2) * (torch.arange(len(lens)) > 0)
    return evolve(sequences, visible=Lengths(visible))


def selection(sequences, count=128):
    """Some positions of each token's request, with gaps. Padding gets positions that no request has."""
    selected = torch.full((len(sequences.slots), count), 1 << 20, dtype=torch.int32)
    lens = sequences.kv_lens.device.repeat_interleave(sequences.query_starts.device.diff())
    positions = torch.arange(count).flip(0)
    for token, length in enumerate(lens.tolist()):
        is_chosen = (positions < length) & ((positions + token) % 3 > 0) & (token > 0)
        selected[token] = torch.where(is_chosen, positions, -1)
    return selected


def assert_as_reference(ours, query, cache, sequences, scoring=SCORING, **options):
    theirs, real = REFERENCE.paged_attention(query, cache, sequences, scoring, **options), sequences.slots >= 0
    torch.testing.assert_close(ours.out[real], theirs.out[real], atol=0.02, rtol=0.02)
    if sequences.visible is not None:
        torch.testing.assert_close(ours.lse[real], theirs.lse[real], atol=1e-3, rtol=1e-3)
        assert ours.out.is_contiguous()
        assert ours.lse.is_contiguous()


CASES = {
    # The kernel on sm_80 and sm_89, on sm_90, and on sm_100; then the batch.
    "decode": ((FA2, FA3, FA2), DECODE, GQA),
    "decode with more requests than tokens": ((FA2, FA3, FA2), DECODE, {**GQA, "padding": (0, 2)}),
    "decode without a bound": ((FA2, FA3, FA2), [(0, 9), (1, 5)], {**GQA, "bound": False, "padding": (0, 0)}),
    "drafts": ((FA2, FA3, FA2), DRAFTS, {**GQA, "block": 16, "dtype": torch.float16}),
    "prefill": ((FA2, FA3, FA2), MIXED, {**GQA, "bound": False}),
    "one KV head": ((FA2, FA3, FA2), DECODE, {**GQA, "kv_heads": 1, "sizes": (256, 256)}),
    "window": ((FA2, FA3, FA2), MIXED, {**GQA, "scoring": Scoring(scale=0.2, window=7)}),
    "window in decode": ((FA2, FA3, FA2), DECODE, {**GQA, "scoring": Scoring(scale=0.2, window=2)}),
    "soft cap": ((FA2, FA3, FA2), MIXED, {**GQA, "scoring": Scoring(scale=1, soft_cap=2)}),
    "no mask": ((FA2, FA3, FA2), MIXED, {**GQA, "scoring": Scoring(scale=0.2, causal=False)}),
    "window without a mask": ((TRITON,) * 3, MIXED, {**GQA, "scoring": Scoring(scale=1, window=7, causal=False)}),
    "smaller values": ((TRITON, FA3, TRITON), MIXED, {**GQA, "sizes": (192, 128)}),
    "float32": ((TRITON,) * 3, DECODE, {**GQA, "dtype": torch.float32}),
    "odd heads": ((TRITON,) * 3, DECODE, {**GQA, "sizes": (20, 20)}),
    "wide heads": ((TRITON,) * 3, DECODE, {**GQA, "sizes": (512, 512)}),
    "small blocks": ((TRITON,) * 3, DECODE, {**GQA, "block": 8}),
    "sharded decode": ((FA2, FA3, FA2), DECODE, {**GQA, "visible": True}),
    "sharded drafts": ((FA2, FA3, FA2), DRAFTS, {**GQA, "visible": True}),
    "sharded prefill": ((TRITON,) * 3, MIXED, {**GQA, "visible": True}),
    "latent decode": ((TRITON, DENSE, TRITON), DECODE, LATENT),
    "latent decode in blocks of 16": ((TRITON, FA3, TRITON), DECODE, {**LATENT, "block": 16}),
    "latent drafts": ((TRITON, FA3, TRITON), DRAFTS, LATENT),
    "latent prefill": ((TRITON, FA3, TRITON), MIXED, {**LATENT, "dtype": torch.float16}),
    "sharded latent drafts": ((TRITON, DENSE, TRITON), DRAFTS, {**LATENT, "visible": True}),
    "sparse": ((TRITON, SPARSE, SPARSE), DRAFTS, {**LATENT, "selected": 128}),
    "sparse prefill": ((TRITON, SPARSE, SPARSE), [(9, 70)], {**LATENT, "selected": 128, "padding": (260, 0)}),
    "sharded sparse": ((TRITON, SPARSE, SPARSE), DRAFTS, {**LATENT, "selected": 128, "visible": True}),
    "sparse float16": ((TRITON,) * 3, DECODE, {**LATENT, "selected": 128, "dtype": torch.float16}),
    "few selected": ((TRITON,) * 3, DECODE, {**LATENT, "selected": 24}),
}


@pytest.mark.parametrize(("capability", "column"), [(80, 0), (89, 0), (90, 1), (100, 2)])
def test_each_batch_gets_its_kernel_and_the_right_result(capability, column, subtests):
    with emulated_gpu(capability) as calls:
        backend = with_vllm()
        for name, (kernels, requests, options) in CASES.items():
            with subtests.test(name):
                options = dict(options)
                scoring, count = options.pop("scoring", SCORING), options.pop("selected", 0)
                is_sharded = options.pop("visible", False)
                query, cache, sequences = batch(requests, **options)
                sequences = with_visible(sequences) if is_sharded else sequences
                selected = selection(sequences, count) if count else None
                calls.clear()
                ours = backend.paged_attention(query, cache, sequences, scoring, selected=selected)
                assert list(calls) == [kernels[column]] * (kernels[column] is not TRITON)
                assert_as_reference(ours, query, cache, sequences, scoring, selected=selected)


def test_a_gpu_before_ampere_gets_no_attention_kernel():
    with emulated_gpu(75) as calls:
        backend = with_vllm()
        backend.paged_attention(*batch(DECODE, **GQA), SCORING)
        assert not calls


def test_sparse_attention_skips_other_layers_pages():
    query, cache, sequences = batch(DRAFTS, **LATENT)
    pages = torch.stack([torch.full_like(cache.keys, torch.nan), cache.keys], dim=1)[:, 1]
    out, selected = torch.empty(len(query), 16, 512, dtype=query.dtype), selection(sequences)
    with emulated_gpu() as calls:
        backend = with_vllm()
        ours = backend.paged_attention(
            query, backend.kv_cache(pages, 576, 512), sequences, SCORING, selected=selected, out=out
        )
    assert ours.out is out
    assert calls[SPARSE] == 1
    assert_as_reference(ours, query, cache, sequences, selected=selected)


@pytest.mark.parametrize(("capability", "kernel"), [(80, FA2), (90, FA3)])
@pytest.mark.parametrize(("keys", "causal"), [(20, True), (33, True), (7, False)])
def test_expanded_latents(capability, kernel, keys, causal):
    query, key, both = (randn(n, 4, size, dtype=torch.bfloat16) for n, size in [(20, 192), (keys, 192), (keys, 256)])
    arguments = query, key, both[..., 128:], Scoring(scale=0.1, causal=causal)
    with emulated_gpu(capability) as calls:
        ours, theirs = with_vllm().attention(*arguments), REFERENCE.attention(*arguments)
    assert calls[kernel] == 1
    torch.testing.assert_close((ours.out, ours.lse), (theirs.out, theirs.lse), atol=0.02, rtol=0.02)


def one_pass():
    return override_forward_context(ForwardContext({}, None, {}))


@pytest.mark.parametrize(
    ("capability", "options", "steps", "variant"),
    [
        (80, GQA, [DECODE, [(1, 100)]], "plain"),
        (90, GQA, [DRAFTS, [(1, 100), (2, 0)]], "plain"),
        (90, LATENT, [DECODE, [(1, 100)]], "plain"),
        (90, LATENT, [DRAFTS, [(1, 100), (2, 0)]], "sharded"),
        (100, LATENT, [DRAFTS, [(1, 100), (2, 0)]], "sparse"),
    ],
)
def test_a_graph_of_two_layers_replays_other_lengths(capability, options, steps, variant):
    """The layers share what is derived from the lengths, but no other pass may get it."""
    tokens = 4 * max(new for new, _ in steps[0])

    def inputs_for(requests):
        query, cache, sequences = batch(
            requests, **options, padding=(tokens - sum(new for new, _ in requests), 4 - len(requests))
        )
        sequences = with_visible(sequences) if variant == "sharded" else sequences
        return query, cache, sequences, selection(sequences) if variant == "sparse" else None

    buffers = query, cache, sequences, selected = inputs_for(steps[0])
    with emulated_gpu(capability) as calls:
        backend = with_vllm()
        attend = partial(backend.paged_attention, query, cache, sequences, SCORING, selected=selected)
        with one_pass():
            attend()
        with backend.graph_pool().record() as graph, one_pass():
            results = [attend(), attend()]
        assert max(calls.values()) == 3
        for requests in reversed(steps):
            step = inputs_for(requests)
            copy_into(buffers, step)
            graph.replay()
            with one_pass():
                eager = attend()
            for result in (*results, eager):
                assert_as_reference(map_tensors(result, torch.clone), *step[:3], selected=step[3])
