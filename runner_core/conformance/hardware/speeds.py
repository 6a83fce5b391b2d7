"""The speeds of the kernels that take most of a step, each replayed from a graph."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_core.conformance.bench import Bench
from runner_core.conformance.hardware.device import require_fp8, wait_for
from runner_core.conformance.hardware.operations import BLOCKS, FEW_LATENT, FP8, GQA, LATENT
from runner_core.conformance.hardware.sampling import host_choice
from runner_strategies import Backend, InputQuantization, Routing, Scoring, Weight

ROUND_SECONDS, ROUNDS, MOST_REPEATS = 0.05, 3, 200
COPY = "copy"


@frozen
class Work:
    """Something to time, and how much it does."""

    sizes: str
    run: Callable[[], object]
    bytes: int = 0  # that it must read or write
    flops: int = 0
    in_graph: bool = True


@frozen
class Speed:
    """How long one run of a `Work` took."""

    sizes: str
    seconds: float
    bytes: int
    flops: int


def _choose(bench: Bench, served: int, small: int) -> int:
    """On an accelerator, operands are far larger than its caches. On the host they are small, so the check is short."""
    return small if bench.backend.device.type == "cpu" else served


def _noise(bench: Bench, *shape: int) -> Tensor:
    """It is drawn on the device, as the host would take seconds for a gigabyte."""
    return torch.randn(shape, dtype=bench.dtype, device=bench.backend.device)


def _copy(bench: Bench) -> Work:
    source = torch.ones(_choose(bench, 512, 64) << 20, dtype=torch.int8, device=bench.backend.device)
    run = partial(torch.empty_like(source).copy_, source)
    return Work(f"{source.nbytes >> 20} MiB read and written", run, 2 * source.nbytes, in_graph=False)


def _attention(bench: Bench, sizes: tuple[int, int, int, int], count: int, context: int, is_prefill: bool) -> Work:
    (heads, kv_heads, key_size, value_size), backend = sizes, bench.backend
    count, context, is_latent = _choose(bench, count, 1), _choose(bench, context, 128), key_size > value_size
    new = context if is_prefill else 1
    requests = [(new, context - new)] * count
    cache, (sequences, _) = bench.cache(kv_heads, key_size, value_size, is_latent, requests), bench.sequences(requests)
    keys = _noise(bench, context, kv_heads, key_size)
    for slots in sequences.slots[: count * context].split(context):
        backend.write_kv(cache, keys, None if is_latent else keys, slots)
    query, scoring = _noise(bench, count * new, heads, key_size), Scoring(scale=key_size**-0.5)
    run, name = partial(backend.paged_attention, query, cache, sequences, scoring), f"{count} x {context:,} tokens"
    if is_prefill:  # the causal mask leaves half of the pairs
        return Work(name, run, flops=count * context**2 * heads * (key_size + value_size))
    return Work(name, run, count * keys.nbytes * (1 if is_latent else 2))


def _weight(bench: Bench, shape: tuple[int, int, int], dtype: torch.dtype | None) -> Weight:
    values = _noise(bench, *shape)
    if dtype is None:
        return Weight(values.mul_(0.01))
    block = BLOCKS if dtype == FP8 else (1, shape[2])
    scales = torch.full((shape[0], shape[1] // block[0], shape[2] // block[1]), 1e-3, device=values.device)
    rounding = InputQuantization(dtype, group=BLOCKS[1] if dtype == FP8 else None)
    weight = Weight(values.mul_(10).to(dtype), scales, block, input_quantization=rounding)
    return evolve(weight, input_quantization=bench.backend.input_rounding(weight))  # as a served model would


def _linear(bench: Bench, tokens: int, dtype: torch.dtype | None = None) -> Work:
    if dtype == FP8:
        require_fp8(bench.backend)
    outputs, inputs, tokens = (
        _choose(bench, 36_864, 1024),
        _choose(bench, 7168, 1024),
        _choose(bench, tokens, min(tokens, 128)),
    )
    weight = _weight(bench, (1, outputs, inputs), dtype)
    run = partial(bench.backend.linear, _noise(bench, tokens, inputs), bench.prepare(weight))
    sizes = f"{tokens:,} x {inputs:,} -> {outputs:,}"
    return (
        Work(sizes, run, weight.values.nbytes)
        if tokens < 128
        else Work(sizes, run, flops=2 * tokens * outputs * inputs)
    )


def _experts(bench: Bench) -> Work:
    """Each expert gets four tokens."""
    experts, width, inner = _choose(bench, 64, 8), _choose(bench, 2048, 256), _choose(bench, 768, 128)
    gate_up, down = _weight(bench, (experts, 2 * inner, width), None), _weight(bench, (experts, width, inner), None)
    logits = torch.eye(experts // 8).repeat_interleave(8, 1).repeat(4, 1)
    routed = bench.backend.route(bench.on_device(logits), Routing(top_k=8))
    x = _noise(bench, len(logits), width)
    run = partial(bench.backend.experts, x, *routed, bench.prepare(gate_up), bench.prepare(down), None)
    return Work(f"{len(x)} tokens, {experts} experts", run, gate_up.values.nbytes + down.values.nbytes)


def _sampling(bench: Bench, top_p: float) -> Work:
    """The sampler runs outside graphs, so this includes the host's time. It also includes a copy of the logits."""
    rows, vocabulary = _choose(bench, 64, 2), _choose(bench, 151_936, 4096)
    logits = _noise(bench, rows, vocabulary).float() * 3
    choice = host_choice(bench, [0.8] * rows, vocabulary, top_p=[top_p] * rows)
    return Work(f"{rows} x {vocabulary:,}", lambda: bench.backend.sample_logits(logits.clone(), choice), in_graph=False)


WORKLOADS: dict[str, Callable[[Bench], Work]] = {
    "GQA decode": partial(_attention, sizes=GQA, count=32, context=8192, is_prefill=False),
    "GQA decode, one request": partial(_attention, sizes=GQA, count=1, context=131_072, is_prefill=False),
    "GQA prefill": partial(_attention, sizes=GQA, count=1, context=4096, is_prefill=True),
    "MLA decode, 16 heads": partial(_attention, sizes=FEW_LATENT, count=64, context=8192, is_prefill=False),
    "MLA decode, 128 heads": partial(_attention, sizes=LATENT, count=64, context=8192, is_prefill=False),
    "linear, decode": partial(_linear, tokens=16),
    "linear, prefill": partial(_linear, tokens=2048),
    "int8 linear, decode": partial(_linear, tokens=16, dtype=torch.int8),
    "FP8 linear, decode": partial(_linear, tokens=16, dtype=FP8),
    "FP8 linear, prefill": partial(_linear, tokens=2048, dtype=FP8),
    "experts, decode": _experts,
    "sampling": partial(_sampling, top_p=1.0),
    "sampling with top-p": partial(_sampling, top_p=0.9),
}


def _seconds_for_each(backend: Backend, run: Callable[[], object], repeats: int) -> float:
    wait_for(backend)
    started = time.perf_counter()
    for _ in range(repeats):
        run()
    wait_for(backend)
    return (time.perf_counter() - started) / repeats


def prepare(name: str, bench: Bench) -> Work:
    """The operands of a workload, or of `COPY`."""
    return (_copy if name == COPY else WORKLOADS[name])(bench)


def measure(work: Work, backend: Backend) -> Speed:
    """The median of a few rounds, after a first call that may compile."""
    run = work.run
    run()
    if work.in_graph:
        pool = backend.graph_pool()
        with pool.record() as graph:
            work.run()
        run = graph.replay
    repeats = min(int(ROUND_SECONDS / (once := _seconds_for_each(backend, run, 1))), MOST_REPEATS)
    seconds = median(_seconds_for_each(backend, run, repeats) for _ in range(ROUNDS)) if repeats else once
    return Speed(work.sizes, seconds, work.bytes, work.flops)
