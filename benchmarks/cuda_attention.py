"""The cuda backend's attention beside PyTorch's fastest for the same shapes. Needs a GPU, torch and Triton only."""

import warnings
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from runner_backends.cuda import CudaBackend
from runner_strategies import Lengths, Scoring, Sequences

# Heads, KV heads, key size, value size, and the block size that such a model is served with.
GQA, FEW_LATENT, LATENT = (32, 8, 128, 128, 16), (16, 1, 576, 512, 64), (128, 1, 576, 512, 64)
WORKLOADS = [  # name, sizes, requests, new tokens, context
    ("GQA decode", GQA, 1, 1, 131_072),
    ("GQA decode", GQA, 32, 1, 32_768),
    ("GQA decode", GQA, 128, 1, 2048),
    ("GQA prefill", GQA, 1, 4096, 4096),
    ("GQA prefill", GQA, 1, 16_384, 16_384),
    ("MLA decode, 16 heads", FEW_LATENT, 64, 1, 8192),
    ("MLA decode, 128 heads", LATENT, 32, 1, 8192),
]
randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def milliseconds(function):
    """The median time of a call, replayed from a graph as in a step. The L2 cache is cleared before each."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return do_bench(graph.replay, return_mode="median")


def bandwidth():
    """Bytes read in a millisecond by a plain sum."""
    memory = randn(1 << 31)
    return memory.nbytes / milliseconds(memory.sum)


def pytorch_best(query, keys, values, scale):
    """The name, time and result of PyTorch's fastest kernel. Its keys are contiguous, so it reads no block table."""
    found, causal = [], query.shape[2] > 1
    # In decode, the heads of a group become the queries of one.
    grouped = query if causal else query.view(len(query), keys.shape[1], -1, query.shape[3])
    attend = partial(
        F.scaled_dot_product_attention, grouped, keys, values, is_causal=causal, scale=scale, enable_gqa=causal
    )
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        # A kernel that does not take these sizes warns, and then raises.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
            found.append((backend.name, milliseconds(attend), attend().reshape(*query.shape[:3], -1)))
    return min(found, key=lambda each: each[1])


def measure(backend, sizes, requests, new, context):
    """Our time, PyTorch's best kernel and its time, and the bytes of cache that attention reads."""
    heads, kv_heads, key_size, value_size, block_size = sizes
    blocks, scoring = requests * context // block_size, Scoring(scale=key_size**-0.5)
    pages = randn(blocks + 1, kv_heads, block_size, key_size if key_size > value_size else 2 * key_size)
    cache, query = backend.kv_cache(pages, key_size, value_size), randn(requests * new, heads, key_size)
    table = (torch.randperm(blocks, device="cuda") + 1).int().view(requests, -1)
    starts, lengths = torch.arange(requests + 1, device="cuda") * new, torch.full((requests,), context, device="cuda")
    sequences = Sequences(Lengths(starts), Lengths(lengths), table, starts)
    attend = partial(backend.paged_attention, query, cache, sequences, scoring)
    keys, values = (part[table].transpose(1, 2).flatten(2, 3).contiguous() for part in (cache.keys, cache.values))
    by_head = query.view(requests, new, heads, key_size).transpose(1, 2).contiguous()
    ours, (peer, theirs, expected) = milliseconds(attend), pytorch_best(by_head, keys, values, scoring.scale)
    expected = expected.transpose(1, 2).flatten(0, 1).float()
    assert (attend().out - expected).norm() < 0.01 * expected.norm(), "the results differ"
    return ours, peer, theirs, pages[1:].nbytes


if __name__ == "__main__":
    backend, limit = CudaBackend(None), bandwidth()
    print(f"{torch.cuda.get_device_name()}: {limit / 1e6:.0f} GB/s measured\n")
    print("| Workload | Requests | Context | ms | PyTorch, ms | Ratio | Of the bandwidth | TFLOP/s |")
    print("|---" * 8 + "|")
    for name, sizes, requests, new, context in WORKLOADS:
        ours, peer, theirs, size = measure(backend, sizes, requests, new, context)
        flops = requests * new * (2 * context - new) * sizes[0] * (sizes[2] + sizes[3])  # within the causal mask
        cells = name, requests, context, f"{ours:.3f}", f"{theirs:.3f} ({peer})", f"{theirs / ours:.2f}x"
        print("|", " | ".join(map(str, cells)), f"| {size / ours / limit:.0%} | {flops / ours / 1e9:.0f} |")
