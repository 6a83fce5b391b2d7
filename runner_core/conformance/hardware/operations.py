"""Operations with the operands of served models, for which vendors have kernels of their own."""

from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from runner_core.conformance.bench import PADDING, USUAL_BLOCK_SIZE, Bench, Requests
from runner_core.conformance.hardware.device import require_fp8
from runner_core.conformance.operations import Check, indexer, latent_prolog
from runner_strategies import Activation, Lengths, Norm, Routing, Scoring

FP8, BLOCKS = torch.float8_e4m3fn, (128, 128)
# Each ends with a padding request. The contexts end before, at and after the end of a block.
DECODE = (1, 600), (1, 62), (1, 127), (1, 128), (1, 0), (0, 0)
DRAFTS = (3, 520), (2, 63), (3, 126), (0, 0)
PREFILL = (1, 200), (40, 100), (70, 0), (0, 0)
LONG_PREFILL = (260, 20), (0, 0)
LONG_CONTEXT = (1, 5000), (1, 9), (0, 0)  # kernels split such keys among their programs
# Heads, KV heads, key size and value size.
GQA, FEW_LATENT, LATENT = (32, 8, 128, 128), (16, 1, 576, 512), (128, 1, 576, 512)
DEEPSEEK_ROUTING = Routing(top_k=8, sigmoid=True, groups=8, top_groups=4, renormalize=True, scale=2.5)


def _attend(
    bench: Bench,
    sizes: tuple[int, int, int, int],
    requests: Requests,
    selects: int = 0,
    shard: bool = False,
    block_size: int = USUAL_BLOCK_SIZE,
    **scoring: Any,
) -> list[Tensor]:
    heads, kv_heads, key_size, value_size = sizes
    bench.block_size = bench.backend.block_size or block_size
    cache, sequences = bench.filled(kv_heads, key_size, value_size, key_size > value_size, requests)
    ends = torch.tensor([before + index + 1 for new, before in requests for index in range(new)] + [0] * PADDING)
    tokens, selected = len(ends) - PADDING, None
    if selects:
        selected = bench.on_device((ends[:, None] - 1 - 2 * torch.arange(selects)).clamp(min=-1).int())
    if shard:
        sequences = evolve(sequences, visible=Lengths(bench.on_device(ends // 2)))
    # Sharp scores give each token's result to a few keys, so that a key in the wrong place shows.
    query, how = bench.noise(len(ends), heads, key_size), Scoring(scale=3 * key_size**-0.5, **scoring)
    result = bench.backend.paged_attention(query, cache, sequences, how, selected=selected)
    return [result.out[:tokens], *([result.lse[:tokens].clamp(min=-20)] if shard else [])]


def _norms(bench: Bench) -> list[Tensor]:
    backend, norm = bench.backend, bench.norm(4096).prepared_for(bench.dtype)
    in_place = evolve(norm, in_place=True).prepared_for(bench.dtype)
    layer_norm = Norm(bench.noise(128).float(), 1e-6, bench.noise(128).float(), centred=True)
    return [
        *backend.add_normalize(bench.noise(5, 4096), bench.noise(5, 4096), in_place),
        backend.normalize(bench.noise(5, 4096), norm),
        backend.normalize(bench.noise(5, 48, 128)[:, :32], bench.norm(128)),
        backend.normalize(bench.noise(5, 128), layer_norm),
    ]


def _rope(bench: Bench) -> list[Tensor]:
    """A backend may reorder the lanes, so this compares the products of queries and keys."""
    results, positions = [], bench.on_device(torch.arange(5) * 70)
    for size, interleaved in ((128, False), (64, True)):
        query, key, _ = bench.noise(5, 48, size).split([32, 8, 8], dim=1)
        bench.backend.rotate_pair(query, key, positions, bench.rotary(size, interleaved))
        results.append(query.flatten(0, 1).float() @ key.flatten(0, 1).float().T)
    return results


def _route(bench: Bench, experts: int, routing: Routing, biased: bool = False) -> list[Tensor]:
    """The chosen experts come in any order, so this compares each token's weight for every expert."""
    routing = evolve(routing, bias=bench.scores(experts, scale=0.1) if biased else None)
    weights, ids = bench.backend.route(bench.scores(33, experts), routing)
    return [torch.zeros(33, experts).scatter(1, ids.cpu().long(), weights.cpu().float()) * routing.top_k]


def _plain_products(bench: Bench) -> list[Tensor]:
    backend, out = bench.backend, bench.noise(9, 16, 128)
    backend.linear_per_head(
        bench.noise(9, 16, 512), bench.prepare(evolve(bench.weight(128, 512, 16), use="per_head")), out
    )
    return [out, backend.linear(bench.noise(9, 1024), bench.prepare(bench.weight(1003, 1024)), dtype=torch.float32)]


def _beside(bench: Bench) -> list[Tensor]:
    """Shared experts run in this way. The graph is replayed on another input than it was captured with."""
    backend, x, out = bench.backend, bench.noise(9, 1024), bench.noise(9, 1024)
    first, second = (partial(backend.linear, weight=bench.prepare(bench.weight(1024, 1024))) for _ in range(2))

    def run() -> None:
        pending = backend.start_beside(second, first(x))
        backend.launch(Tensor.copy_, out, backend.add(first(x), pending.wait()))

    run()
    eager, pool = out.clone(), backend.graph_pool()
    with pool.record() as graph:
        run()
    x.copy_(bench.noise(9, 1024))
    graph.replay()
    return [eager, out.clone()]


def _linear(bench: Bench, dtype: torch.dtype, block: tuple[int, int]) -> list[Tensor]:
    """Vendors choose a kernel by the number of rows, and by whether the outputs fill whole blocks."""
    if dtype == FP8:
        require_fp8(bench.backend)
    backend = bench.backend
    even, odd = (bench.prepare(bench.scaled_weight((1, outputs, 1024), dtype, block)) for outputs in (1024, 576))
    results = [backend.linear(bench.noise(rows, 1024), weight) for rows in (1, 130) for weight in (even, odd)]
    return [*results, backend.gated_linear(bench.noise(9, 1024), even, None, Activation.SILU)]


def _experts(bench: Bench, dtype: torch.dtype | None = None, by_block: bool = False) -> list[Tensor]:
    """A rank holds all 16 experts, and then half of 32."""
    if dtype == FP8:
        require_fp8(bench.backend)
    backend, results = bench.backend, []
    weights = [
        bench.scaled_weight((16, outputs, inputs), dtype, BLOCKS if by_block else (1, inputs))
        if dtype
        else bench.weight(outputs, inputs, 16)
        for outputs, inputs in ((512, 512), (512, 256))
    ]
    for tokens, local_ids in ((1, None), (70, None), (70, torch.arange(-16, 16, dtype=torch.int32).clamp(min=-1))):
        routing = bench.on_device(Routing(top_k=4, renormalize=True, local_ids=local_ids))
        routed = backend.route(bench.scores(tokens, 16 if local_ids is None else 32), routing)
        gate_up, down = (bench.prepare(evolve(weight, all_experts=local_ids is None)) for weight in weights)
        results.append(backend.experts(bench.noise(tokens, 512), *routed, gate_up, down, None))
    return results


SERVED: dict[str, Check] = {
    "GQA decode": partial(_attend, sizes=GQA, requests=DECODE),
    "GQA with drafts": partial(_attend, sizes=GQA, requests=DRAFTS),
    "GQA prefill": partial(_attend, sizes=GQA, requests=PREFILL),
    "GQA decode of a long context, in small blocks": partial(_attend, sizes=GQA, requests=LONG_CONTEXT, block_size=16),
    "GQA prefill with a long window, in small blocks": partial(
        _attend, sizes=(8, 2, 128, 128), requests=[(300, 200), (0, 0)], block_size=16, window=333
    ),
    "GQA decode over a share": partial(_attend, sizes=(16, 1, 128, 128), requests=DECODE, shard=True),
    "GQA with drafts over a share": partial(_attend, sizes=(16, 1, 128, 128), requests=DRAFTS, shard=True),
    "GQA with heads of 64 and a window": partial(_attend, sizes=(14, 2, 64, 64), requests=PREFILL, window=50),
    "GQA with heads of 256": partial(_attend, sizes=(4, 2, 256, 256), requests=PREFILL),
    "MLA decode with 16 heads": partial(_attend, sizes=FEW_LATENT, requests=DECODE),
    "MLA decode with 128 heads": partial(_attend, sizes=LATENT, requests=DECODE),
    "MLA decode of a long context": partial(_attend, sizes=FEW_LATENT, requests=LONG_CONTEXT),
    "MLA with drafts": partial(_attend, sizes=FEW_LATENT, requests=DRAFTS),
    "MLA prefill, absorbed": partial(_attend, sizes=FEW_LATENT, requests=PREFILL),
    "MLA decode over a share": partial(_attend, sizes=FEW_LATENT, requests=DECODE, shard=True),
    "sparse decode of 2,048 keys": partial(_attend, sizes=(64, 1, 576, 512), requests=DECODE, selects=2048),
    "sparse prefill": partial(_attend, sizes=FEW_LATENT, requests=LONG_PREFILL, selects=128),
    "the indexer with 64 heads": partial(indexer, with_scores=False, heads=64, count=2048),
    "the latent prolog with 16 heads": partial(latent_prolog, heads=16),
    "the latent prolog without a query rank": partial(latent_prolog, query_rank=0),
    "8-bit latent prolog": partial(latent_prolog, eight_bit=True),
    "norms in place, of heads, and centred": _norms,
    "rope on a query and its key": _rope,
    "routing in groups": partial(_route, experts=256, routing=DEEPSEEK_ROUTING, biased=True),
    "routing by softmax": partial(_route, experts=128, routing=Routing(top_k=8, renormalize=True)),
    "routing by sigmoid": partial(_route, experts=160, routing=Routing(top_k=8, sigmoid=True), biased=True),
    "logits, and products for each head": _plain_products,
    "8-bit linear layers by channel": partial(_linear, dtype=torch.int8, block=(1, 1024)),
    "8-bit linear layers by block": partial(_linear, dtype=torch.int8, block=BLOCKS),
    "FP8 linear layers by channel": partial(_linear, dtype=FP8, block=(1, 1024)),
    "FP8 linear layers by block": partial(_linear, dtype=FP8, block=BLOCKS),
    "a product on a second stream, eagerly and from a graph": _beside,
    "experts": _experts,
    "8-bit experts by channel": partial(_experts, dtype=torch.int8),
    "FP8 experts by channel": partial(_experts, dtype=FP8),
    "FP8 experts by block": partial(_experts, dtype=FP8, by_block=True),
}
