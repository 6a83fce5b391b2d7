"""The cpu kernels give a token the same bits in decoding and in prefill, in any batch and on any threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_backends.cpu import library
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.reference import ReferenceBackend
from runner_strategies import Group, Lengths, Refusal, Scoring, Sequences, Weight
from support.operands import paged, randn
from support.recurrences import OPERATIONS, Case

THREADS = 1, 2, 7, 64
every_build = pytest.mark.parametrize("instructions", library.usable_instructions())


def cpu(instructions, threads):
    return CpuBackend(CpuOptions(instructions=instructions, threads=threads))


def part_of(sequences, length, first, end):
    """Tokens `first` to `end` of the first request, which has `length` keys, as a batch of their own."""
    kv_len = length - (int(sequences.query_starts.device[1]) - end)
    starts = Lengths(torch.tensor([0, end - first]))
    return Sequences(starts, Lengths(torch.tensor([kv_len])), sequences.block_table[:1], sequences.slots[first:end])


@every_build
@settings(max_examples=15)
@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16]),
    st.sampled_from([(9, 3, 64, 64, False), (2, 2, 33, 7, False), (16, 1, 160, 128, True)]),
    st.integers(0, 700),
    st.sampled_from([{}, {}, {"window": 150}, {"window": 5, "soft_cap": 3.0}, {"chunk": 200}, {"alibi_slopes": 0.01}]),
    st.data(),
)
def test_attention_in_any_pieces(instructions, dtype, shape, earlier, how, data):
    (heads, kv_heads, *sizes, latent), tokens, backend = shape, 70, cpu(instructions, 1)
    how = {**how, "alibi_slopes": how["alibi_slopes"] * torch.arange(heads)} if "alibi_slopes" in how else how
    requests, scoring = [(tokens, earlier), (1, 300)], Scoring(scale=0.2, **how)
    cache, sequences = paged(backend, requests, kv_heads, *sizes, dtype=dtype, latent=latent, padding=1)
    query = randn(len(sequences.slots), heads, sizes[0], dtype=dtype)
    whole = backend.paged_attention(query, cache, sequences, scoring)
    assert whole.out.isfinite().all()
    for threads, count in zip(THREADS, data.draw(st.permutations([1, 1, 4, 31])), strict=True):
        first = data.draw(st.integers(0, tokens - count))
        rows, alone = slice(first, first + count), part_of(sequences, tokens + earlier, first, first + count)
        part = cpu(instructions, threads).paged_attention(query[rows], cache, alone, scoring)
        assert torch.equal(part.out, whole.out[rows])
        assert torch.equal(part.lse, whole.lse[rows])


@every_build
@pytest.mark.parametrize("sparse", [False, True])
def test_long_contexts_on_any_number_of_threads(instructions, sparse):
    """On several threads, the long requests are split along their context and the short ones are not."""
    requests, scoring = [(1, 20), (2, 3000), (0, 5), (1, 0), (1, 1500)], Scoring(scale=0.2)
    cache, sequences = paged(cpu(instructions, 1), requests, 2, 64, 64, padding=1)
    query, selected = randn(6, 8, 64), None
    if sparse:
        every_other = torch.arange(0, 3000, 2, dtype=torch.int32)
        selected = torch.where(every_other < torch.tensor([21, 3001, 700, 1, 1501, 0])[:, None], every_other, -1)
    first, *others = (
        cpu(instructions, threads).paged_attention(query, cache, sequences, scoring, selected=selected)
        for threads in THREADS
    )
    expected = ReferenceBackend(None).paged_attention(query, cache, sequences, scoring, selected=selected)
    torch.testing.assert_close((first.out, first.lse), (expected.out, expected.lse), atol=1e-4, rtol=1e-4)
    assert all(torch.equal(other.out, first.out) and torch.equal(other.lse, first.lse) for other in others)


@every_build
@pytest.mark.parametrize("normalize", [False, True])
def test_logprobs_of_a_real_vocabulary(instructions, normalize):
    logits = randn(5, 49_153) * 4
    logits[1, 100:], ids = -torch.inf, torch.tensor([[7, 49_152], [200, 3], [0, 0], [49_152, 1], [5, 6]])

    def scored(backend, rows=slice(None)):
        values, ranks = torch.empty(5, 2)[rows], torch.empty(5, dtype=torch.int32)[rows]
        backend.score_logits(logits[rows], ids[rows], values, ranks, normalize)
        return values, ranks

    together = scored(cpu(instructions, 2))
    torch.testing.assert_close(together, scored(ReferenceBackend(None)))
    for row, threads in enumerate(THREADS):
        assert torch.equal(scored(cpu(instructions, threads), slice(row, row + 1))[0][0], together[0][row])


@every_build
@pytest.mark.parametrize("kind", ["delta", "kimi", "mamba"])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_recurrence_whether_or_not_it_stores_each_state(instructions, kind, state_dtype):
    backend = cpu(instructions, 2)
    backend.batch_invariant = True
    case = Case(kind, decodes=(37,), key_size=40, value_size=20, state_dtype=state_dtype)
    every_state, all_pages = case.run(backend)
    arguments, pages = case.arguments()
    targets, stored = arguments[-1].targets, [4, 5, 36]
    targets[[token for token in range(37) if token not in stored]] = -1
    assert torch.equal(getattr(backend, OPERATIONS[kind])(*arguments), every_state)
    torch.testing.assert_close(pages[targets[stored]], all_pages[targets[stored]], rtol=0, atol=0, equal_nan=True)


def test_what_would_be_left_to_gloo_or_torch_is_refused():
    backend = CpuBackend(CpuOptions(shared_memory=False))
    backend.batch_invariant = True
    assert backend.connect(Group(size=2), 1) is None  # a sum of two has only one order
    with pytest.raises(Refusal, match="VLLM_BATCH_INVARIANT needs shared memory"):
        backend.connect(Group(size=3), 1)
    values, scales = torch.zeros(4, 8, dtype=torch.float8_e4m3fn), torch.ones(4, 1)
    with pytest.raises(Refusal, match="VLLM_BATCH_INVARIANT needs a kernel for every weight"):
        backend.pack(Weight(values, scales, block=(1, 8), zero_points=scales))
