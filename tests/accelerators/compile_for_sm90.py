"""Runs the named layers' steps through Triton's own compiler and cache, on a driver that only takes notes.

For each layer it prints a line of JSON, with the kernels that its first step loaded and those that later steps did.
The variable CAPABILITY names another GPU than sm_90.
"""

import json
import os
import re
import subprocess
import sys
from functools import partial
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget

from runner_backends.cuda import CudaBackend
from runner_core.conformance.formats import CACHE_KINDS, WEIGHT_KINDS, cache_format, quantized_weight
from runner_core.sampling.warm_up import run_every_operation
from runner_graph.buffers import map_tensors
from runner_strategies import Lengths, Rotary, Scoring, Sequences, Weight

# Tokens, requests and the longest context. Each size is 1, a multiple of 16, and neither. The first is a padding pass.
STEPS = [(1, 1, 1), (3, 3, 700), (16, 16, 1024), (17, 1, 17), (64, 32, 40_000), (300, 7, 5000), (70_000, 1, 131_072)]


def describe(name, cubin, shared):
    """What the machine code says of a kernel."""
    cuobjdump = triton.knobs.nvidia.cuobjdump.path
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage, code = (
            subprocess.check_output([cuobjdump, flag, file.name], text=True, stderr=subprocess.DEVNULL)
            for flag in ("-res-usage", "-sass")
        )
    return {
        "name": name,
        "shared": shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "loads": sorted(set(re.findall(r"\bLDG[A-Z]*\.E\S*", code))),
    }


class Driver:
    def __init__(self):
        self.utils, self.loaded = self, []

    def get_current_target(self):
        return GPUTarget("cuda", int(os.environ.get("CAPABILITY", 90)), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 * 1024}

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None

    def load_binary(self, name, cubin, shared, device):
        self.loaded.append(describe(name, cubin, shared))
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass


class MetaBackend(CudaBackend):
    def _find_device(self):
        return torch.device("meta")

    def upload(self, array):
        return torch.from_numpy(array).to(self.device)


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def numbers(count):
    """Every other size starts 8 bytes into its memory, as a slice of a batch's lengths may."""
    return tensor(count + count % 2, dtype=torch.int64)[count % 2 :]


def batch(tokens, requests, longest, block, shard=False):
    table = tensor(requests, -(-longest // block), dtype=torch.int32)
    visible = Lengths(numbers(tokens)) if shard else None
    return Sequences(Lengths(numbers(requests + 1)), Lengths(numbers(requests)), table, numbers(tokens), visible)


def cache_of(backend, kind, shape, key_size, value_size, latent, dtype=torch.bfloat16):
    """`shape` is its blocks, heads and block size. With a `kind`, it is in 8 bits."""
    if kind is None:
        return backend.kv_cache(tensor(*shape, key_size + value_size * (not latent), dtype=dtype), key_size, value_size)
    format = map_tensors(cache_format(kind, dtype, shape[1], key_size, value_size, latent), lambda x: x.to("meta"))
    return backend.quantized_cache(tensor(*shape, format.key_bytes + format.value_bytes, dtype=torch.uint8), format)


def gqa(
    backend,
    tokens,
    requests,
    longest,
    heads=32,
    kv_heads=8,
    size=128,
    block=16,
    dtype=torch.bfloat16,
    kind=None,
    **scoring,
):
    """The first pass has a cache of one block."""
    cache = cache_of(backend, kind, (longest, kv_heads, block), size, size, False, dtype)
    query, keys, values = tensor(tokens, heads + 2 * kv_heads, size, dtype=dtype).split([heads, kv_heads, kv_heads], 1)
    sequences = batch(tokens, requests, longest, block)
    backend.rotate(query, numbers(tokens), Rotary(tensor(4096, size, dtype=dtype), False))
    backend.write_kv(cache, keys, values, sequences.slots)
    backend.paged_attention(query, cache, sequences, Scoring(scale=0.1, **scoring))


def latent(backend, tokens, requests, longest, heads=16, sparse=False, shard=False, kind=None):
    cache = cache_of(backend, kind, (longest, 1, 64), 576, 512, True)
    sequences = batch(tokens, requests, longest, 64, shard)
    selected = tensor(tokens, 2048, dtype=torch.int32) if sparse else None
    if sparse:
        index = cache_of(backend, kind, (longest, 1, 64), 128, 128, True)
        backend.select_tokens(tensor(min(tokens, 300), 64, 128), tensor(tokens, 64), index, sequences, selected[:300])
    backend.rotate(tensor(tokens, heads, 192)[..., 128:], numbers(tokens), Rotary(tensor(4096, 64), True))
    backend.write_kv(cache, tensor(tokens, 1, 576), None, sequences.slots)
    backend.paged_attention(tensor(tokens, heads, 576), cache, sequences, Scoring(scale=0.1), selected=selected)


def expanded(backend, tokens, requests, longest):
    keys, values = tensor(longest, 128, 192), tensor(longest, 128, 256)[..., 128:]
    backend.attention(tensor(tokens, 128, 192), keys, values, Scoring(scale=0.1, causal=requests == 1))


def products(backend, tokens, requests, longest, kind=None):
    """A linear layer and 16 experts. Without a `kind`, they are not quantised."""

    def weight(*shape):
        if kind is None:
            return Weight(tensor(*shape))
        return map_tensors(quantized_weight(kind, shape, rounds_inputs=False), lambda x: x.to("meta"))

    x, routed = tensor(tokens, 512), (tensor(tokens, 4, dtype=torch.float32), tensor(tokens, 4, dtype=torch.int32))
    backend.linear(x, weight(1, 256, 512))
    backend.experts(x, *routed, weight(16, 512, 512), weight(16, 512, 256), None)


def sampler(backend, tokens, requests, longest):
    """Every other vocabulary has rows that are not aligned."""
    run_every_operation(backend, 151_936 + longest % 2)


LAYERS = {
    "gqa": gqa,
    "mla": latent,
    "sparse": partial(latent, heads=128, sparse=True),
    "expanded": expanded,
    "sampler": sampler,
    "products": products,
    **{f"products_{kind}": partial(products, kind=kind) for kind in WEIGHT_KINDS},
    "mla_shard": partial(latent, heads=128, shard=True),
    "heads_of_64": partial(gqa, heads=14, kv_heads=2, size=64, block=64, dtype=torch.float16),
    "heads_of_96": partial(gqa, heads=32, kv_heads=32, size=96),
    "heads_of_256": partial(gqa, heads=16, size=256, window=4096, soft_cap=50.0),
    **{f"gqa_{kind}": partial(gqa, kind=kind) for kind in CACHE_KINDS},
    **{f"mla_{kind}": partial(latent, kind=kind) for kind in CACHE_KINDS},
    "sparse_fp8_by_token": partial(latent, heads=128, sparse=True, kind="fp8_by_token"),
    "heads_of_256_int8_by_token": partial(gqa, heads=16, size=256, kind="int8_by_token"),
}


def compiled_by(layer, driver):
    backend, loaded = MetaBackend(None), []
    for steps in (STEPS[:1], STEPS[1:]):
        for step in steps:
            layer(backend, *step)
        loaded.append(driver.loaded)
        driver.loaded = []
    return dict(zip(("first", "later"), loaded, strict=True))


if __name__ == "__main__":
    triton.runtime.driver.set_active(driver := Driver())
    for name in sys.argv[1:]:
        print(json.dumps(compiled_by(LAYERS[name], driver)), flush=True)
