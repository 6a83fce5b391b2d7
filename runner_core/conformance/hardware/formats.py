"""Every kind of quantised weight and cache, at sizes that vendors' kernels take."""

from functools import partial

import torch
from attrs import evolve
from torch import Tensor

from runner_core.conformance.bench import PADDING, Bench
from runner_core.conformance.faults import Skipped
from runner_core.conformance.formats import CACHE_KINDS, WEIGHT_KINDS, cache_format, quantized_weight
from runner_core.conformance.hardware.operations import DECODE, PREFILL
from runner_core.conformance.operations import Check
from runner_strategies import AnyWeight, Refusal, Routing, Scoring


def _prepared(bench: Bench, kind: str, shape: tuple[int, int, int], rounds_inputs: bool) -> AnyWeight:
    weight = evolve(quantized_weight(kind, shape, rounds_inputs=rounds_inputs), all_experts=shape[0] > 1)
    try:
        return bench.prepare(bench.on_device(weight))
    except Refusal as refusal:
        raise Skipped(str(refusal)) from None


def _linear(bench: Bench, kind: str) -> list[Tensor]:
    """With the checkpoint's rounding of inputs and without, as those may be different kernels."""
    weights = [_prepared(bench, kind, (1, 256, 512), rounds) for rounds in (False, True)]
    return [bench.backend.linear(bench.noise(rows, 512), weight) for weight in weights for rows in (1, 70)]


def _experts(bench: Bench, kind: str) -> list[Tensor]:
    """Rounding to 4 bits is left out: it would magnify the first product's last bits beyond any tolerance."""
    rounds_inputs = kind not in ("mxfp4", "nvfp4")
    gate_up, down = (_prepared(bench, kind, shape, rounds_inputs) for shape in ((4, 512, 256), (4, 256, 256)))
    routed = bench.backend.route(bench.scores(9, 4), Routing(top_k=2, renormalize=True))
    return [bench.backend.experts(bench.noise(9, 256), *routed, gate_up, down, None)]


def _attend(bench: Bench, kind: str, heads: int, key_size: int, value_size: int) -> list[Tensor]:
    backend, is_latent = bench.backend, key_size > value_size
    format = cache_format(kind, bench.dtype, heads, key_size, value_size, is_latent)
    if is_latent and kind == "fp8_static":  # a checkpoint has one scale for the latent and its rope key
        format = evolve(format, keys=evolve(format.values, scale=torch.full((1, key_size - value_size), 0.01)))
    try:
        backend.check_cache_format(format)
    except Refusal as refusal:
        raise Skipped(str(refusal)) from None
    results = []
    for requests in (DECODE, PREFILL):
        cache, (sequences, _) = bench.quantized_cache(format, requests), bench.sequences(requests)
        keys, values = (bench.noise(len(sequences.slots), heads, size) for size in (key_size, value_size))
        backend.write_kv(cache, keys, None if is_latent else values, sequences.slots)
        tokens = sum(new for new, _ in requests)
        query, scoring = bench.noise(tokens + PADDING, 16, key_size), Scoring(scale=key_size**-0.5)
        results.append(backend.paged_attention(query, cache, sequences, scoring).out[:tokens])
    return results


FORMATS: dict[str, Check] = {
    **{f"{kind} linear layers": partial(_linear, kind=kind) for kind in WEIGHT_KINDS},
    **{f"{kind} experts": partial(_experts, kind=kind) for kind in WEIGHT_KINDS if kind != "flatquant"},
    **{
        f"{kind} cache of {name}": partial(_attend, kind=kind, heads=heads, key_size=key_size, value_size=value_size)
        for name, heads, key_size, value_size in (("heads", 2, 128, 128), ("latents", 1, 576, 512))
        for kind in CACHE_KINDS
        if kind != ("int8_latent" if name == "heads" else "int8_static")  # no checkpoint has these
    },
}
