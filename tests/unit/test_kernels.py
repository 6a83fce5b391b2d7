"""Each native kernel against the reference backend, at awkward sizes, for each instruction set that the machine has."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner_backends.cpu import library
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.reference import ReferenceBackend
from runner_strategies import (
    Activation,
    Choice,
    LatentProlog,
    Lengths,
    LowRank,
    Norm,
    Partial,
    Refusal,
    Rotary,
    Routing,
    Scoring,
    Sequences,
    Weight,
)
from support.operands import paged, randn
from support.statistics import assert_drawn_from

REFERENCE = ReferenceBackend(None)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(scope="module", params=library.usable_instructions())
def cpu(request):
    return CpuBackend(CpuOptions(instructions=request.param, threads=3 if request.param == "portable" else 2))


def test_the_fastest_build_is_chosen_that_the_processor_has_and_the_compiler_made(monkeypatch):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"portable": set(), "avx2": {"avx2"}, "avx512": {"avx512bw"}, "avx512_bf16": {"avx512_bf16"}}
    expected = [name for name, needed in needs.items() if needed <= flags]
    assert CpuBackend(CpuOptions()).library.instructions == expected[-1]
    monkeypatch.setattr(library, "find_spec", lambda name: None if "avx512" in name else find_spec(name))
    assert CpuBackend(CpuOptions()).library.instructions == expected[:2][-1]


def test_instructions_that_the_processor_lacks_are_refused(monkeypatch):
    monkeypatch.setattr(library._open("portable"), "instruction_sets", lambda: 2)
    with pytest.raises(Refusal, match="this processor has no avx512_bf16"):
        CpuBackend(CpuOptions(instructions="avx512_bf16"))


def assert_close(actual, expected):
    """Both sides sum in float32 and round once, so they differ by at most one step of their type."""
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual, expected, rtol=max(torch.finfo(actual.dtype).eps, 1e-4), atol=1e-4)


def assert_attends_alike(cpu, ours, theirs, cache):
    """With a bfloat16 dot product, each weight of the softmax is also rounded, by at most half a step."""
    assert_close(ours.lse, theirs.lse)
    if cpu.library.instructions == "avx512_bf16" and cache.dtype == torch.bfloat16:
        step, largest = torch.finfo(cache.dtype).eps, float(cache.values.nan_to_num().abs().max())
        torch.testing.assert_close(ours.out, theirs.out, rtol=step, atol=step / 2 * largest)
    else:
        assert_close(ours.out, theirs.out)


@given(DTYPES, DTYPES, st.integers(1, 30), st.integers(1, 70))
def test_rows_need_not_have_the_weights_type(cpu, row_type, weight_type, rows, inputs):
    x, values = randn(rows, inputs, dtype=row_type), randn(1, 70, inputs, dtype=weight_type)
    assert_close(cpu.linear(x, cpu.pack(Weight(values)), dtype=torch.float32), x.float() @ values[0].float().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_odd_number_of_inputs_takes_nothing_from_the_product_before(cpu, dtype):
    for inputs, value in ((32, torch.nan), (31, 1.0)):
        weight = cpu.pack(Weight(torch.ones(1, 3, inputs, dtype=torch.bfloat16)))
        product = cpu.linear(torch.full((1, inputs), value, dtype=dtype), weight)
    assert product.tolist() == [[31, 31, 31]]


@given(DTYPES, st.integers(1, 200), st.integers(1, 150), st.integers(1, 100), st.booleans())
def test_linear(cpu, dtype, rows, inputs, outputs, biased):
    x, weight = randn(rows, inputs + 3, dtype=dtype)[:, 3:], Weight(randn(1, outputs, inputs, dtype=dtype))
    bias = randn(outputs) if biased else None
    assert_close(cpu.linear(x, cpu.pack(weight), bias), REFERENCE.linear(x, weight, bias))


@given(
    DTYPES,
    st.sampled_from([1, 3, 4, 100]),
    st.sampled_from([5, 16, 32, 96]),
    st.sampled_from(Activation),
    st.booleans(),
)
def test_gated_linear(cpu, dtype, rows, outputs, activation, biased):
    x, weight = randn(rows, 21, dtype=dtype), Weight(randn(1, 2 * outputs, 21, dtype=dtype) / 4)
    bias = randn(2 * outputs) if biased else None
    # Where the kernel gates, it does not round the product first.
    product = REFERENCE.linear(x, weight, bias, dtype if outputs % cpu.library.layout.panel else torch.float32)
    expected = REFERENCE.activate(product, activation, gated=True).to(dtype)
    assert_close(cpu.gated_linear(x, cpu.pack(weight), bias, activation), expected)


@given(DTYPES, st.integers(1, 70), st.integers(1, 40))
def test_embedding_reads_packed_rows_back_exactly(cpu, dtype, vocabulary, width):
    table, ids = randn(vocabulary, width, dtype=dtype), torch.arange(vocabulary).flip(0)
    assert torch.equal(cpu.embed(ids, cpu.pack(Weight(table[None]))), table[ids])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_round_as_torch_does(cpu, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    one = cpu.pack(Weight(torch.ones(1, 1, 1)))
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(cpu.linear(every[:, None], one, dtype=torch.float32)[:, 0], every.float(), **exact)
    between = torch.cat(
        [(every[1:].double() + every[:-1].double()).div(2).float(), randn(999) * 1e5, randn(999) * 1e-6]
    )
    torch.testing.assert_close(cpu.linear(between[:, None], one, dtype=dtype)[:, 0], between.to(dtype), **exact)


@given(DTYPES, st.integers(2, 100), st.booleans())
def test_norms(cpu, dtype, size, centred):
    x, residual = randn(5, 3, size + 1, dtype=dtype)[..., 1:], randn(5, 3, size, dtype=dtype, seed=1)
    norm = Norm(randn(size), 1e-5, randn(size, seed=2) if centred else None, centred)
    assert_close(cpu.normalize(x, norm), REFERENCE.normalize(x, norm))
    for pair in zip(cpu.add_normalize(x, residual, norm), REFERENCE.add_normalize(x, residual, norm), strict=True):
        assert_close(*pair)


@given(DTYPES, st.integers(1, 50), st.sampled_from(Activation), st.booleans(), st.sampled_from([1, 40]))
def test_activations(cpu, dtype, size, activation, gated, spread):
    x = randn(3, 2 * size, dtype=dtype) * spread
    assert_close(cpu.activate(x, activation, gated), REFERENCE.activate(x, activation, gated))


@given(DTYPES, st.integers(1, 20), st.integers(0, 9), st.booleans())
def test_rope(cpu, dtype, half, untouched, interleaved):
    ours, theirs = (randn(4, 3, 2 * half + untouched, dtype=dtype) for _ in range(2))
    rotary, positions = Rotary(randn(9, 2 * half, dtype=dtype), interleaved), torch.tensor([8, 0, 3, 3])
    cpu.rotate(ours, positions, rotary)
    REFERENCE.rotate(theirs, positions, rotary)
    assert_close(ours, theirs)


@given(
    DTYPES,
    st.lists(st.tuples(st.sampled_from([0, 1, 1, 2, 5, 40]), st.integers(0, 130)), min_size=1, max_size=4),
    st.sampled_from([(1, 1), (6, 2), (8, 1), (70, 1)]),
    st.sampled_from([(8, 8), (20, 12), (72, 64), (16, 16), (64, 64), (32, 80), (32, 96), (33, 7)]),
    st.builds(
        Scoring,
        scale=st.just(0.3),
        window=st.sampled_from([0, 0, 1, 50]),
        soft_cap=st.sampled_from([0.0, 3.0]),
        causal=st.booleans(),
    ),
)
def test_paged_attention(cpu, dtype, requests, heads, sizes, scoring):
    cache, sequences = paged(cpu, requests, heads[1], *sizes, dtype=dtype, padding=2)
    query = randn(len(sequences.slots), heads[0], sizes[0], dtype=dtype)
    ours, theirs = (backend.paged_attention(query, cache, sequences, scoring) for backend in (cpu, REFERENCE))
    assert_attends_alike(cpu, ours, theirs, cache)


@pytest.mark.parametrize("new", [1, 150])
@pytest.mark.parametrize("latent", [False, True])
def test_bfloat16_attention_over_many_chunks(cpu, new, latent):
    cache, sequences = paged(cpu, [(new, 300)], 1, 96, 64, dtype=torch.bfloat16, latent=latent)
    query = randn(new, 16 if latent else 3, 96, dtype=torch.bfloat16)
    results = (b.paged_attention(query, cache, sequences, Scoring(scale=0.2)) for b in (cpu, REFERENCE))
    assert_attends_alike(cpu, *results, cache)


def test_reference_attention_is_torchs():
    query, keys, values = randn(5, 4, 8), randn(12, 2, 8, seed=1), randn(12, 2, 6, seed=2)
    mask = torch.ones(5, 12).tril(7).bool()
    by_head = (x.transpose(0, 1) for x in (query, keys, values))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, attn_mask=mask, scale=0.4, enable_gqa=True)
    assert_close(REFERENCE.attention(query, keys, values, Scoring(scale=0.4)).out, expected.transpose(0, 1))


@pytest.mark.parametrize("cut", [0, 1, 30])
def test_merged_parts_equal_the_whole_even_when_one_is_empty(cpu, cut):
    query, keys, values = randn(3, 4, 8), randn(60, 2, 8, seed=1), randn(60, 2, 8, seed=2)
    scoring = Scoring(scale=0.5, causal=False)
    parts = [cpu.attention(query, keys[part], values[part], scoring) for part in (slice(cut), slice(cut, None))]
    merged, whole = cpu.merge(*parts), REFERENCE.attention(query, keys, values, scoring)
    assert_close(merged.out, whole.out)
    assert_close(merged.lse, whole.lse)


@given(DTYPES, st.integers(1, 40))
def test_sinks_in_place_even_for_a_token_without_keys(cpu, dtype, size):
    attended, sinks = Partial(randn(3, 4, size, dtype=dtype), randn(3, 4) * 3), randn(4)
    attended.lse[0], expected = -torch.inf, torch.empty_like(attended.out)
    REFERENCE.add_sinks(attended, sinks, expected)
    cpu.add_sinks(attended, sinks, attended.out)
    assert_close(attended.out, expected)


@given(DTYPES, DTYPES, st.lists(st.integers(1, 20), min_size=1, max_size=3))
def test_cast(cpu, source, target, shape):
    x = randn(*shape, dtype=source)
    assert torch.equal(cpu.cast(x, target), x.to(target))
    assert CpuBackend.cast not in cpu.portable_operations


@given(
    st.sampled_from([torch.int8, torch.float8_e4m3fn]),
    st.integers(1, 20),
    st.integers(1, 150),
    st.integers(1, 100),
    st.sampled_from([(1, 1000), (8, 32), (128, 128)]),
)
def test_8_bit_linear_for_each_head(cpu, dtype, rows, inputs, outputs, block):
    values = (randn(3, outputs, inputs) ** 3 * 9).clamp(-127, 127).to(dtype)  # from subnormal to large
    scales = randn(3, -(-outputs // block[0]), -(-inputs // block[1])) / 50
    x, weight, out = randn(rows, 3, inputs), Weight(values, scales, block), torch.empty(3, rows, outputs)
    cpu.linear_per_head(x, cpu.pack(weight), out.transpose(0, 1))
    assert_close(out, torch.stack([x[:, head] @ weight.dequantized(head).T for head in range(3)]))


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("size", [2.0**-40, 1.0, 2.0**40])
def test_every_fp8_value_is_read_exactly_beside_any_activation(cpu, rows, size):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)  # all but NaN
    values = codes.view(torch.float8_e4m3fn).view(1, -1, 1)
    x = torch.arange(1, rows + 1)[:, None] * size
    weight = cpu.pack(Weight(values, torch.full((1, len(codes), 1), 2.0**-20), (1, 1)))
    assert torch.equal(cpu.linear(x, weight), x * values.float().view(1, -1) * 2.0**-20)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.sampled_from([1, 5, 120]))
def test_repeated_rows_get_their_products_wherever_they_lie(cpu, kinds, run):
    """The rows differ in their last input alone."""
    x = randn(1, 2, 20).repeat(len(kinds) * run, 1, 1)
    x[:, 0, -1] = torch.tensor(kinds).repeat_interleave(run)
    weight, out = Weight(randn(2, 40, 20)), torch.full((len(x), 2, 40), torch.nan)
    cpu.linear_per_head(x, cpu.pack(weight), out)
    assert_close(out, torch.einsum("thi,hoi->tho", x, weight.values))

    gate_up, down = Weight(randn(5, 32, 20) / 4), Weight(randn(5, 20, 16) / 4)
    routed = REFERENCE.route(randn(len(x), 5), Routing(top_k=2))
    assert_close(
        cpu.experts(x[:, 0], *routed, cpu.pack(gate_up), cpu.pack(down), None),
        REFERENCE.experts(x[:, 0], *routed, gate_up, down, None),
    )


@given(st.booleans(), st.booleans(), st.sampled_from([(1, 1), (4, 2), (3, 1)]), st.booleans(), st.integers(1, 4))
def test_routing(cpu, sigmoid, biased, groups, renormalize, top_k):
    bias = randn(12) / 9 if biased else None
    how = {"groups": groups[0], "top_groups": groups[1], "renormalize": renormalize, "scale": 2.5}
    routing, logits = Routing(top_k=top_k, sigmoid=sigmoid, bias=bias, **how), randn(30, 12)
    for pair in zip(cpu.route(logits, routing), REFERENCE.route(logits, routing), strict=True):
        torch.testing.assert_close(*pair)
    assert set(cpu.route(logits * torch.nan, routing)[1].flatten().tolist()) <= set(range(12))  # padding


@given(st.sampled_from([1, 3, 250]), st.integers(1, 40), st.sampled_from([1, 7, 16, 25, 32, 40]), st.booleans())
def test_experts(cpu, tokens, hidden, inner, with_shared):
    gate_up, down = Weight(randn(5, 2 * inner, hidden) / 4), Weight(randn(5, hidden, inner) / 4)
    x, shared = randn(tokens, hidden), randn(tokens, hidden, seed=1) if with_shared else None
    routed = REFERENCE.route(randn(tokens, 5), Routing(top_k=2, local_ids=torch.tensor([-1, 3, 0, -1, 4])))
    assert_close(
        cpu.experts(x, *routed, cpu.pack(gate_up), cpu.pack(down), shared),
        REFERENCE.experts(x, *routed, gate_up, down, shared),
    )


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 3, 20]), st.integers(0, 130)), min_size=1, max_size=3),
    st.sampled_from([1, 5, 70]),
    st.sampled_from([1, 16, 60]),
    st.booleans(),
)
def test_selection_and_attention_over_it(cpu, requests, heads, count, scored):
    cache, sequences = paged(cpu, requests, 1, 20, 12, padding=1, latent=True)
    query, gains = randn(len(sequences.slots), heads, 20), randn(len(sequences.slots), heads)
    ours, theirs = (torch.empty(len(query), count, dtype=torch.int32) for _ in range(2))
    scores = torch.empty(2, *ours.shape) if scored else (None, None)
    cpu.select_tokens(query, gains, cache, sequences, ours, scores[0])
    REFERENCE.select_tokens(query, gains, cache, sequences, theirs, scores[1])
    assert torch.equal(ours, theirs)
    if scored:
        torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-4)
    results = (b.paged_attention(query, cache, sequences, Scoring(scale=0.2), selected=ours) for b in (cpu, REFERENCE))
    assert_close(*(result.out for result in results))


def prolog_for(backend, low_rank=0, latent_bias=None):
    return LatentProlog(
        down=backend.pack(Weight(randn(1, low_rank + 26, 9))),
        query_norm=Norm(randn(low_rank), 1e-6) if low_rank else None,
        query_up=backend.pack(Weight(randn(1, 4 * (7 + 6), low_rank or 9))),
        absorb=backend.pack(Weight(randn(4, 20, 7))),
        latent_norm=Norm(randn(20), 1e-6, latent_bias),
        rotary=Rotary(randn(30, 6), interleaved=True),
        heads=4,
    )


@pytest.mark.parametrize("low_rank", [0, 11])
@pytest.mark.parametrize("latent_bias", [None, randn(20, seed=1)])
def test_latent_prolog(cpu, low_rank, latent_bias):
    results = []
    for backend in (cpu, REFERENCE):
        cache, sequences = paged(backend, [(3, 20), (1, 0)], 1, 26, 20, padding=1, latent=True)
        prolog = prolog_for(backend, low_rank, latent_bias)
        outputs = backend.latent_prolog(randn(5, 9), torch.tensor([20, 21, 22, 0, 0]), prolog, cache, sequences.slots)
        results.append((*outputs, cache.keys.nan_to_num(7)))
    for pair in zip(*results, strict=True):
        assert_close(*pair)


def test_slots_and_blocks_beyond_the_cache_stay_inside_it(cpu):
    memory, slots = torch.full((4, 1, 16, 26), torch.nan), torch.tensor([32, 63])
    cache = cpu.kv_cache(memory[:2].zero_(), 26, 20)
    cpu.write_kv(cache, randn(2, 1, 26), None, slots)
    cpu.latent_prolog(randn(2, 9), torch.tensor([0, 1]), prolog_for(cpu), cache, slots)
    assert memory[2:].isnan().all()
    beyond = Sequences(Lengths(torch.tensor([0, 1])), Lengths(torch.tensor([5])), torch.tensor([[3]]).int(), slots[:1])
    assert cpu.paged_attention(randn(1, 2, 26), cache, beyond, Scoring(scale=0.3)).out.isfinite().all()


def choice(rows, temperature=1.0, top_k=1 << 30, top_p=1.0, min_p=0.0, seeds=None, positions=None):
    return Choice(
        *(torch.full((rows,), value) for value in (temperature, top_k, top_p, min_p)),
        torch.arange(rows) * -(2**54 + 1) if seeds is None else seeds,
        torch.arange(rows) if positions is None else positions,
    )


@given(
    st.integers(1, 300),
    st.sampled_from([0.0, 0.3, 1.5]),
    st.sampled_from([1, 7, 1 << 30]),
    st.sampled_from([1e-9, 0.55, 0.93, 1.0]),
    st.sampled_from([0.0, 0.1, 1.0]),
)
def test_truncation_and_draws(cpu, size, temperature, top_k, top_p, min_p):
    ours = randn(12, size) * 2
    ours[:, 1::5] = -torch.inf
    theirs, how = ours.clone(), choice(12, temperature, top_k, top_p, min_p)
    cpu.truncate(ours, how)
    REFERENCE.truncate(theirs, how)
    assert_close(ours, theirs)
    assert torch.equal(cpu.pick(ours, how), REFERENCE.pick(theirs, how))


@pytest.mark.parametrize("spread", [0.01, 3, 30])
@pytest.mark.parametrize("top_p", [0.5, 0.9, 1.0])
def test_draws_from_a_real_vocabulary_whether_flat_or_peaked(cpu, spread, top_p):
    ours, how = randn(8, 49_153) * spread, choice(8, 0.8, top_p=top_p)
    theirs = ours.clone()
    cpu.truncate(ours, how)
    REFERENCE.truncate(theirs, how)
    assert (ours.isfinite().sum(1) - theirs.isfinite().sum(1)).abs().max() <= 1  # the kernel sums in float32
    assert torch.equal(cpu.pick(ours, how), REFERENCE.pick(theirs, how))


@pytest.mark.parametrize("spread", [0, 0.01, 3, 300])
@pytest.mark.parametrize("top_k", [1, 50, 49_000])
def test_top_k_of_a_real_vocabulary_with_ties(cpu, spread, top_k):
    logits = (randn(4, 49_153) * spread).bfloat16().float()
    expected = logits >= logits.topk(top_k).values[:, -1:]
    cpu.truncate(logits, choice(4, top_k=top_k))
    assert torch.equal(logits.isfinite(), expected)


def test_a_product_is_the_same_whatever_the_batch_and_however_threads_share_it(cpu):
    x, weight, results = randn(200, 70, dtype=torch.bfloat16), Weight(randn(1, 999, 70, dtype=torch.bfloat16)), []
    for threads, rows in ((1, 200), (2, 1), (3, 3), (7, 8), (16, 97)):
        backend = CpuBackend(CpuOptions(threads=threads, instructions=cpu.library.instructions))
        packed = backend.pack(weight)
        with backend.graph_pool().record() as graph:  # many loops in one call, as in a model
            parts = [backend.linear(part, packed, dtype=torch.float32) for part in x.split(rows)]
        graph.replay()
        results.append(torch.cat(parts))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_are_independent_across_seeds_and_across_positions(cpu, varied):
    logits, rows = randn(50), 40_000
    how = choice(
        rows, **{"seeds": torch.full((rows,), 3), "positions": torch.full((rows,), 3), varied: torch.arange(rows)}
    )
    drawn, chances = cpu.pick(logits.expand(rows, -1), how), logits.softmax(0)
    assert_drawn_from(drawn, chances)
    assert_drawn_from(drawn[0::2] * 50 + drawn[1::2], torch.outer(chances, chances).flatten())


def test_logits_of_any_batch_reuse_the_same_memory_once_they_are_dead():
    cpu = CpuBackend(CpuOptions())
    weight, x = Weight(randn(1, 1 << 16, 8, dtype=torch.bfloat16)), randn(9, 8, dtype=torch.bfloat16)
    packed = cpu.pack(weight)
    kept = cpu.linear(x[4:], packed, None, torch.float32)
    addresses = {cpu.linear(x[:rows], packed, None, torch.float32).data_ptr() for rows in (4, 9, 6)}
    assert addresses == {kept.data_ptr() + kept.nbytes}
    assert_close(kept, REFERENCE.linear(x[4:], weight, None, torch.float32))


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
def test_any_logits_give_a_valid_token(cpu, value):
    for backend in (cpu, REFERENCE):
        logits, how = torch.full((2, 21), value), choice(2, top_k=5, top_p=0.5)
        backend.truncate(logits, how)
        assert all(0 <= token < 21 for token in [*backend.pick(logits, how), *backend.pick(logits)])


@pytest.mark.parametrize("instructions", library.usable_instructions())
@pytest.mark.parametrize(
    ("dtype", "tokens", "threads"), [(torch.float32, 150, 3), (torch.bfloat16, 9, 2), (torch.float16, 1, 5)]
)
def test_adapters_in_any_order_and_at_any_rank(instructions, dtype, tokens, threads):
    generator, ranks, widths = torch.Generator().manual_seed(tokens), [16, 5, 0, 1], (150, 3, 64)

    def noise(*shape):
        return (torch.randn(shape, generator=generator) / 4).to(dtype)

    down, up, x, out = (
        noise(4, 2, 3, 16, 75),
        noise(4, 2, 16, sum(widths)),
        noise(tokens, 2, 75),
        noise(tokens, 2, sum(widths)),
    )
    for slot, rank in enumerate(ranks):
        down[slot, :, :, rank:], up[slot, :, rank:] = 0, 0
    slots, expected = (torch.arange(tokens) ** 2 // 3 + 1) % 5 - 1, out.double()
    for token, slot in enumerate(slots.tolist()):
        reduced = torch.einsum("hpri,hi->phr", down[slot].double(), x[token].double()) * (slot >= 0)
        parts = zip(reduced, up[slot].double().split(widths, 2), strict=True)
        expected[token] += torch.cat([torch.einsum("hr,hro->ho", *pair) for pair in parts], dim=1)
    adapters = LowRank(down.flatten(2, 3), up, torch.tensor(ranks).int(), widths, torch.tensor([0, 150, 153]).int())
    CpuBackend(CpuOptions(threads, instructions)).add_low_rank(out, x, adapters, slots.int())
    torch.testing.assert_close(out, expected.to(dtype))
