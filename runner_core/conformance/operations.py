"""A backend's operations at the sizes of real models, each against the reference backend in float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from runner_core.conformance.bench import CONTEXT, PADDING, REQUESTS, TOKENS, Bench
from runner_core.conformance.recurrences import RECURRENCES
from runner_strategies import (
    Activation,
    Backend,
    Choice,
    ExpertMLP,
    InputQuantization,
    LatentProlog,
    Lengths,
    LowRank,
    Routing,
    Scoring,
)

TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # of the largest value
EIGHT_BIT_TOLERANCE = 6e-2  # where inputs are rounded, the last bit of one may decide which way
FP8_TOLERANCE = 0.15  # the same, for inputs that keep only four bits

Check = Callable[[Bench], list[Tensor]]


def _written_keys(bench: Bench, latent: bool) -> list[Tensor]:
    cache, sequences = bench.filled(1, 576, 512, True) if latent else bench.filled(2, 128, 128, False)
    return [bench.backend.read_keys(cache, sequences.block_table[0], 100, 301)]


def _paged(bench: Bench, sizes: tuple[int, int, int], shard: bool = False, **scoring: Any) -> list[Tensor]:
    cache, sequences = bench.filled(*sizes, latent=sizes[1] > sizes[2])
    if shard:
        visible_lens = torch.tensor([150, 60, 61, 61, 0, 0, 1, 2, 2, *[0] * PADDING])
        sequences = evolve(sequences, visible=Lengths(bench.on_device(visible_lens)))
    query = bench.noise(TOKENS + PADDING, 8, sizes[1])
    result = bench.backend.paged_attention(query, cache, sequences, Scoring(scale=sizes[1] ** -0.5, **scoring))
    return [result.out[:TOKENS], *([result.lse[:TOKENS].clamp(min=-20)] if shard else [])]


def _with_alibi(bench: Bench) -> list[Tensor]:
    return _paged(bench, (2, 64, 64), alibi_slopes=bench.on_device(0.5 ** torch.arange(1, 9)))


def _expanded(bench: Bench) -> list[Tensor]:
    backend, query = bench.backend, bench.noise(20, 2, 192)
    parts = [
        backend.attention(query, bench.noise(n, 2, 192), bench.noise(n, 2, 128), Scoring(scale=0.07, causal=causal))
        for n, causal in ((20, True), (70, False))
    ]
    merged = backend.merge(*parts)
    return [merged.out, merged.lse]


def indexer(bench: Bench, with_scores: bool, heads: int = 16, count: int = 32) -> list[Tensor]:
    """Backends may break near ties differently, so this compares the scores of what they select."""
    backend = bench.backend
    cache, sequences = bench.filled(1, 128, 128, True)
    query, gains = bench.noise(TOKENS + PADDING, heads, 128), bench.noise(TOKENS + PADDING, heads)
    selected = torch.empty(len(query), count, dtype=torch.int32, device=backend.device)
    scores = torch.empty_like(selected, dtype=torch.float32) if with_scores else None
    backend.select_tokens(query, gains, cache, sequences, selected, scores)
    rows, found = [row for row, (new, _) in enumerate(REQUESTS) for _ in range(new)], []
    for token, row in enumerate(rows):
        keys = backend.read_keys(cache, sequences.block_table[row], 0, CONTEXT)[selected[token].long(), 0]
        own = gains[token].float() @ (query[token].float() @ keys.float().T).relu()
        found.append(own.masked_fill(selected[token] < 0, -200))
    results = [torch.stack(found), *([] if scores is None else [scores[:TOKENS].clamp(min=-200)])]
    return [(selected[:TOKENS] < 0).float(), *(result.sort().values for result in results)]


def _sparse(bench: Bench) -> list[Tensor]:
    cache, sequences = bench.filled(1, 576, 512, True)
    ends = torch.tensor([before + index + 1 for new, before in REQUESTS for index in range(new)] + [0] * PADDING)
    selected = (ends[:, None] - 1 - 3 * torch.arange(32)).clamp(min=-1).int()
    query, scoring = bench.noise(len(ends), 8, 576), Scoring(scale=0.04)
    result = bench.backend.paged_attention(query, cache, sequences, scoring, selected=bench.on_device(selected))
    return [result.out[:TOKENS]]


def latent_prolog(bench: Bench, heads: int = 2, query_rank: int = 1536, eight_bit: bool = False) -> list[Tensor]:
    """A backend may reorder the rope lanes, so this compares attention over what the prolog wrote."""
    backend, cache, (sequences, positions) = bench.backend, bench.cache(1, 576, 512, True), bench.sequences()
    down, query_up = (
        evolve(
            bench.weight(*shape, eight_bit=eight_bit),
            input_quantization=InputQuantization(torch.int8) if eight_bit else None,
        )
        for shape in ((query_rank + 576, 1024), (heads * 192, query_rank or 1024))
    )
    unpacked = LatentProlog(
        down=down,
        query_norm=bench.norm(query_rank) if query_rank else None,
        query_up=query_up,
        absorb=evolve(bench.weight(512, 128, heads), use="per_head"),
        latent_norm=bench.norm(512),
        rotary=bench.rotary(64, True),
        heads=heads,
    )
    prolog, hidden = backend.prepare_prolog(unpacked, bench.prepare), bench.noise(len(positions), 1024)
    query, source = backend.latent_prolog(hidden, positions, prolog, cache, sequences.slots)
    return [source, backend.paged_attention(query[:TOKENS], cache, sequences, Scoring(scale=0.05)).out]


def _rows(bench: Bench) -> list[Tensor]:
    backend, x, norm = bench.backend, bench.noise(5, 256), bench.norm(256)
    results = [backend.normalize(x, norm), *backend.add_normalize(x, bench.noise(5, 256), norm)]
    results += [backend.activate(x, activation, gated=True) for activation in Activation if not activation.extensions]
    results += [backend.add(x, bench.noise(5, 256))]
    results += [backend.apply_gate(x, bench.noise(5, size), sigmoid) for size, sigmoid in ((1, False), (256, True))]
    for interleaved in (False, True):
        heads = bench.noise(5, 2, 128)
        backend.rotate(heads, torch.arange(5, device=backend.device) * 70, bench.rotary(64, interleaved))
        results.append(heads.flatten(0, 1).float() @ heads.flatten(0, 1).float().T)
    return results


def _products(bench: Bench, eight_bit: bool) -> list[Tensor]:
    backend, x, weight = bench.backend, bench.noise(9, 256), partial(bench.weight, eight_bit=eight_bit)
    local_ids = torch.tensor([-1] * 8 + list(range(8)))
    routing = Routing(top_k=3, sigmoid=True, groups=4, top_groups=2, renormalize=True, scale=2.5, local_ids=local_ids)
    routing = evolve(bench.on_device(routing), bias=bench.noise(16, scale=0.1).float())
    routed = backend.route(bench.noise(9, 16).float(), routing)
    gate_up, down = bench.prepare(weight(128, 256, 8)), bench.prepare(weight(256, 64, 8))
    return [
        backend.linear(x, bench.prepare(weight(96, 256)), bench.noise(96).float()),
        backend.gated_linear(x, bench.prepare(weight(96, 256)), None, Activation.SILU),
        backend.experts(x, *routed, gate_up, down, bench.noise(9, 256)),
    ]


def _custom_experts(bench: Bench) -> list[Tensor]:
    backend, x, prepare = bench.backend, bench.noise(9, 256), bench.prepare
    routed = backend.route(bench.noise(9, 4).float(), Routing(top_k=2))
    kinds = [
        ExpertMLP(alpha=1.702, limit=1.0, up_offset=1.0, gate_up_bias=bench.noise(4, 128).float()),
        ExpertMLP(activation=Activation.GELU_TANH, down_bias=bench.noise(4, 256).float()),
        ExpertMLP(limit=0.3, limits_activated=True),
        ExpertMLP(activation=Activation.RELU2, gated=False),
    ]
    first = prepare(bench.weight(128, 256, 4))
    return [backend.activate(x, Activation.RELU2, gated) for gated in (False, True)] + [
        backend.custom_experts(x, *routed, first, prepare(bench.weight(256, 64 if mlp.gated else 128, 4)), None, mlp)
        for mlp in kinds
    ]


def _other_formats(bench: Bench) -> list[Tensor]:
    """A kernel that cannot read such weights must decline them."""
    backend, x, prepare = bench.backend, bench.noise(9, 64), bench.prepare
    coarse = InputQuantization(torch.int8, bench.on_device(torch.tensor(2.0)))
    table = evolve(bench.four_bit_weight(9, 64), use="lookup")
    routed = backend.route(bench.noise(9, 4).float(), Routing(top_k=4))
    gate_up, down = prepare(bench.four_bit_weight(64, 64, 4)), prepare(bench.four_bit_weight(64, 32, 4))
    return [
        backend.linear(x, prepare(bench.four_bit_weight(96, 64))),
        backend.linear(x, prepare(evolve(bench.weight(96, 64, eight_bit=True), input_quantization=coarse))),
        backend.embed(bench.on_device(torch.tensor([8, 0, 3])), prepare(table)),
        backend.experts(x, *routed, gate_up, down, None),
    ]


def _sampling(bench: Bench) -> list[Tensor]:
    logits, rows = bench.noise(6, 1000, scale=3).float(), torch.arange(6)
    top_p, min_p = torch.tensor([[1, 1, 0.8, 1, 0.5, 1], [0, 0, 0, 0.1, 0, 0]])
    top_k = torch.tensor([1000, 20, 1000, 1000, 50, 1000])
    choice = bench.on_device(Choice(rows / 4, top_k, top_p, min_p, (rows - 3) * 7**20, rows + 5))
    bench.backend.truncate(logits, choice)
    return [logits.isfinite().float(), torch.nn.functional.one_hot(bench.backend.pick(logits, choice), 1000).float()]


def _peaks(bench: Bench) -> list[Tensor]:
    logits = bench.noise(5, 1003, scale=3).float()
    logits[0, 1002], logits[1, 17], logits[2, 500], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    bench.backend.peaks(logits, peaks := logits.new_empty(5))
    return [peaks.nan_to_num(nan=30, posinf=20, neginf=-20)]


def _slots_and_load(bench: Bench) -> list[Tensor]:
    """Three ranks' rows, of which 5, 0 and 8 are real. Each of 6 experts has two slots."""
    backend, ids = bench.backend, bench.on_device(torch.arange(48).view(24, 2) * 5 % 6)
    table = torch.cat([torch.arange(12).view(6, 2).flip(0), torch.full((1, 2), -1)])
    counts, table, load = (bench.on_device(x.int()) for x in (torch.tensor([7, 1, 12]), table, torch.ones(12)))
    slots = backend.map_experts(backend.drop_padding(ids, counts, 2), table)
    backend.count_choices(load, slots)
    return [slots, load]


def _low_rank(bench: Bench) -> list[Tensor]:
    """Three slots, whose ranks are 8, 5 and 0, in a layer of two parts. No size is a whole number of vectors."""
    down, up = bench.noise(3, 2, 16, 203) / 8, bench.noise(3, 2, 8, 300)
    for slot, rank in ((1, 5), (2, 0)):
        down[slot].unflatten(1, (2, 8))[:, :, rank:], up[slot, :, rank:] = 0, 0
    ranks, starts, slots = (bench.on_device(torch.tensor(x).int()) for x in ([8, 5, 0], [0, 261], [1, -1, 0, 0, 2]))
    out = bench.noise(5, 2, 300)
    bench.backend.add_low_rank(out, bench.noise(5, 2, 203), LowRank(down, up, ranks, (261, 39), starts), slots)
    return [out]


GQA, LATENT = (2, 128, 128), (1, 576, 512)  # KV heads, key size and value size

# A check that names an option does what Ascend's documentation forbids, though it works in practice.
CHECKS: dict[str, Check] = {
    "experts' slots and their load, without padding": _slots_and_load,
    "a cache write with negative slots": partial(_written_keys, latent=False),
    "a latent cache write with negative slots": partial(_written_keys, latent=True),
    "paged attention over packed queries (see the option paged_attention)": partial(_paged, sizes=GQA),
    "paged attention with a window and a soft cap": partial(_paged, sizes=(2, 64, 64), window=50, soft_cap=2.0),
    "paged attention over a share, with log-sum-exp": partial(_paged, sizes=GQA, shard=True),
    "paged attention with ALiBi": _with_alibi,
    "latent attention": partial(_paged, sizes=LATENT),
    "latent attention with log-sum-exp (see the option latent_lse)": partial(_paged, sizes=LATENT, shard=True),
    "expanded attention, merged": _expanded,
    "the indexer": partial(indexer, with_scores=False),
    "the indexer with scores": partial(indexer, with_scores=True),
    "sparse attention": _sparse,
    "the latent prolog": latent_prolog,
    "norms, activations and rope": _rows,
    "linear layers and experts": partial(_products, eight_bit=False),
    "8-bit linear layers and experts": partial(_products, eight_bit=True),
    "experts with biases, limits and other activations": _custom_experts,
    "4-bit weights and rounded inputs": _other_formats,
    "LoRA adapters": _low_rank,
    **RECURRENCES,
    "sampling": _sampling,
    "the peaks of logits that hold NaN or infinity": _peaks,
}


def predates_kernels(backend: Backend) -> bool:
    """Whether it overrides operations outright. It then cannot decline newer operands, and is not checked on them."""
    products: list[Callable[..., Any]] = [Backend.linear, Backend.experts, Backend.embed, Backend.paged_attention]
    return any(map(backend.overrides, products))


def checks_for(backend: Backend) -> dict[str, Check]:
    """`CHECKS`, without those that are newer than this backend."""
    newer = _other_formats, _custom_experts, _with_alibi, _slots_and_load, *RECURRENCES.values()
    return {name: check for name, check in CHECKS.items() if not (check in newer and predates_kernels(backend))}


def _tolerance(format: str, dtype: torch.dtype) -> float:
    if "fp" in format.lower() or format == "flatquant":
        return FP8_TOLERANCE
    return EIGHT_BIT_TOLERANCE if format == "8-bit" or "a8" in format else TOLERANCES[dtype]


@torch.inference_mode()
def difference(name: str, check: Check, backend: Backend, reference: Backend, dtype: torch.dtype) -> str | None:
    """How far the backend is from the reference, or None if it is close enough. A name starts with its format."""
    tolerance = _tolerance(name.split()[0], dtype)
    results = zip(check(Bench(backend, dtype, dtype)), check(Bench(reference, torch.float32, dtype)), strict=True)
    errors = [(ours.cpu() - theirs).abs().max() / theirs.abs().max().clamp(min=1) for ours, theirs in results]
    worst = float(torch.stack(errors).max())
    return None if worst <= tolerance else f"off by {worst:.2g} of the largest value"


def wrong_operations(backend: Backend, reference: Backend) -> Iterator[str]:
    """Describes each check that the backend fails, in its first type, and in float16 if it has that."""
    for dtype in (each for each in backend.dtypes if each in (backend.dtypes[0], torch.float16)):
        for name, check in checks_for(backend).items():
            try:
                failure = difference(name, check, backend, reference, dtype)
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            if failure:
                yield f"{name}, in {dtype}: {failure}"
