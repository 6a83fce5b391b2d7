"""The sampler on each backend, against a plain restatement of every option. Ascend is emulated, CUDA interpreted."""

import functools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from attrs import evolve

import ascend
from ascend import wheel
from ascend.torch_operators import DeviceRules
from runner_backends.cpu.backend import CpuBackend, CpuOptions
from runner_backends.cuda import CudaBackend
from runner_backends.npu.backend import NpuBackend, NpuOptions
from runner_backends.reference import ReferenceBackend
from runner_core.sampling.options import SamplingOptions, ThinkingMarkers
from runner_core.schedule import Grammar
from runner_strategies import Choice, HostChoice, Lengths
from support.marks import slow
from support.ranks import apart
from support.sampling import Steps
from support.statistics import assert_drawn_from

REFERENCE = ReferenceBackend(None)
VOCAB, PROMPT, LENGTH = 11, [3, 9, 1, 2, 4], 17
MARKERS = ThinkingMarkers(start=[1, 2], natural_end=[7, 7], forced_end=[5, 6, 8])
OPTIONS = {
    "greedy": SamplingOptions(top_k=2, top_p=0.1),
    "sampled": SamplingOptions(temperature=1.3, seed=-5),
    "truncated": SamplingOptions(temperature=0.9, top_k=6, top_p=0.9, min_p=0.05, seed=1),
    "penalised": SamplingOptions(presence_penalty=0.7, frequency_penalty=0.3, repetition_penalty=1.4),
    "encouraged": SamplingOptions(temperature=1, seed=2, frequency_penalty=-0.2, repetition_penalty=0.8),
    "biased": SamplingOptions(allowed_ids=[0, 4, 8, 10], logit_bias={4: 1.5, 10: -0.5}),
    "long": SamplingOptions(min_tokens=6, stop_ids=[0, 1, 99], logit_bias={0: 9}),
    "polite": SamplingOptions(bad_words=[[3], [4, 0], [0, 0, 0], [0, 2]], logit_bias={0: 3, 2: 2}),
    "terse": SamplingOptions(bad_words=[[5]], thinking_budget=4),
    "rethinking": SamplingOptions(thinking_budget=1, temperature=2, seed=3, logit_bias={1: 5, 2: 5}),
    "forced": SamplingOptions(forced_ids=[10, 9, 8, 7, 6, 5, 4], presence_penalty=1),
    "grammar": SamplingOptions(min_tokens=99, stop_ids=[2]),
}


class Static(ReferenceBackend):
    """The portable defaults of a device that has no kernels."""

    reads_on_host = False


def on_backend(test):
    """Replaces a backend's name with the backend. Ascend's runs in a process of its own, under the device's rules."""
    others = {
        "reference": REFERENCE,
        "static": Static(None),
        "cpu": CpuBackend(CpuOptions()),
        "cuda": CudaBackend(None),
    }

    def emulated(**arguments):
        ascend.install()
        sample = Steps.sample

        def under_the_rules(*operands):
            with DeviceRules():
                return sample(*operands)

        Steps.sample = under_the_rules
        test(NpuBackend(NpuOptions()), **arguments)

    @functools.wraps(test)
    def run(backend, **arguments):
        if backend != "npu":
            return test(others[backend], **arguments)
        wheel.contents()  # while there is still a network
        return apart(emulated)(**arguments)

    return run


@functools.cache
def model(name, position):
    return torch.tensor(np.random.default_rng([len(name), position]).normal(size=VOCAB) * 2, dtype=torch.float32)


def grammar_allows(position):
    """At times it allows only the stop token."""
    return [2] if position % 4 == 0 else [token for token in range(VOCAB) if (token + position) % 3]


def last_end(tokens, marker):
    return max((end for end in range(len(tokens) + 1) if tokens[:end][-len(marker) :] == marker), default=0)


def restated(name, tokens):
    """The logits for the token after these, as the request's options and its grammar leave them."""
    options, logits, output = OPTIONS[name], model(name, len(tokens)).clone(), tokens[len(PROMPT) :]
    allowed = grammar_allows(len(tokens)) if name == "grammar" else options.allowed_ids or range(VOCAB)
    logits[[token for token in range(VOCAB) if token not in allowed]] = -torch.inf
    for token, bias in options.logit_bias.items():
        logits[token] += bias
    if len(output) < options.min_tokens and allowed != [2]:
        logits[[token for token in options.stop_ids if token < VOCAB]] = -torch.inf
    for token in set(tokens):
        logits[token] *= 1 / options.repetition_penalty if logits[token] > 0 else options.repetition_penalty
    for token, count in Counter(output).items():
        logits[token] -= options.presence_penalty + options.frequency_penalty * count
    for *prefix, last in options.bad_words:
        if not prefix or output[-len(prefix) :] == prefix:
            logits[last] = -torch.inf
    opened, *closed = (last_end(tokens, m) for m in (MARKERS.start, MARKERS.natural_end, MARKERS.forced_end))
    if options.thinking_budget and opened > max(closed) and len(tokens) - opened >= options.thinking_budget:
        written = max(count for count in range(3) if tokens[len(tokens) - count :] == MARKERS.forced_end[:count])
        logits.fill_(-torch.inf)[MARKERS.forced_end[written]] = 0
    return logits


def drawn_alone(backend, name, tokens):
    """The next token and its truncated logits. Only a backend with noise of its own is asked for the draw."""
    options, logits = OPTIONS[name], restated(name, tokens)[None]
    values = options.temperature, options.top_k or VOCAB, options.top_p, options.min_p, options.seed or 0, len(tokens)
    choice = Choice(
        *(
            torch.tensor([value], dtype=torch.int64 if at in (1, 4, 5) else torch.float32)
            for at, value in enumerate(values)
        )
    )
    REFERENCE.truncate(logits, choice)
    token = REFERENCE.pick(logits, choice)
    if options.temperature and isinstance(backend, NpuBackend):
        token = draw(backend, logits.clone(), np.array([options.seed]), np.array([len(tokens)]))
    if options.forced_ids:
        token = options.forced_ids[min(len(tokens) - len(PROMPT), len(options.forced_ids) - 1)]
    return int(token), logits[0]


def draw(backend, logits, seeds, positions, *, known=True):
    ones, top_k = np.ones(len(logits), dtype=np.float32), np.full(len(logits), logits.shape[1])
    lengths = Lengths(torch.from_numpy(positions), positions if known else None)
    return backend.sample_logits(logits, HostChoice(ones, top_k, ones, 0 * ones, seeds, lengths))[0]


@pytest.mark.parametrize(
    ("backend", "drafts", "overlapped"),
    [
        *((name, 0, False) for name in ("reference", "cpu", "static", "npu")),
        *((name, 3, True) for name in ("reference", "cpu", "static", "npu", "cuda")),
        ("reference", 3, False),
        slow("npu", 3, False),
        slow("cuda", 0, False),
    ],
)
@on_backend
def test_a_mixed_batch_equals_each_request_alone(backend, drafts, overlapped):
    rng, expected = random.Random(0), {}
    steps = Steps(
        backend, VOCAB, 16, drafts, overlapped=overlapped, thinking=MARKERS, report_processed=True, report_logits=True
    )
    for key, options in OPTIONS.items():
        steps.add(key, PROMPT, evolve(options, logprobs=None if key == "greedy" else -1))
        expected[key] = tokens = list(PROMPT)
        while len(tokens) <= LENGTH + drafts:
            tokens.append(drawn_alone(backend, key, tokens)[0])
    lengths, unreported, rejections = dict.fromkeys(OPTIONS, len(PROMPT)), Counter(), Counter()
    rewound = {"penalised", "terse"} if not drafts else set()

    while running := [key for key in OPTIONS if lengths[key] < LENGTH]:
        running = rng.sample(running, max(len(running) - 1, 1))  # in any order, and one request rests
        for key in [key for key in running if key in rewound and lengths[key] == 14]:
            lengths[key] = 7
            rewound.remove(key)
        guesses = {
            key: [token if rng.random() < 0.75 else rng.randrange(VOCAB) for token in expected[key][lengths[key] :]]
            for key in running
            if drafts
        }
        guesses = {key: tokens[: rng.randint(0, drafts)] for key, tokens in guesses.items()}
        batch = steps.schedule({key: lengths[key] - 1 + unreported[key] for key in running}, guesses)
        rows = [
            model(key, lengths[key] + at) for key, n in zip(running, batch.query_lens, strict=True) for at in range(n)
        ]
        bits = [[sum(1 << token for token in grammar_allows(lengths["grammar"] + at))] for at in range(drafts + 1)]
        grammar = Grammar(["grammar"], np.array(bits, dtype=np.int32)) if "grammar" in running else None
        result = steps.sample(batch, torch.stack(rows), grammar)

        assert result.failures() == {}
        for index, (key, tokens) in enumerate(zip(running, result.tokens(), strict=True)):
            right = [
                guess == token
                for guess, token in zip(guesses.get(key, ()), expected[key][lengths[key] :], strict=False)
            ]
            assert tokens == expected[key][lengths[key] :][: [*right, False].index(False) + 1], key
            for at in range(len(tokens) * (key != "greedy")):
                scores, row = result.logprobs.wait(), result.logprob_starts[index] + at
                logits = drawn_alone(REFERENCE, key, expected[key][: lengths[key] + at])[1]
                assert scores.ids[row, 0] == tokens[at]
                torch.testing.assert_close(scores.values[row], logits[scores.ids[row].long()], msg=key)
                torch.testing.assert_close(scores.values[row, 1:], logits.sort(descending=True).values, msg=key)
            lengths[key] += len(tokens)
            unreported[key] = (len(right) + 1 - len(tokens)) * overlapped
            rejections[len(right) + 1 - len(tokens)] += 1
    assert set(rejections) == set(range(drafts + 1))
    assert not rewound


@pytest.mark.parametrize("backend", ["reference", "static", "cuda", "npu"])
@on_backend
def test_raw_logprobs_of_any_width_precede_the_rules(backend):
    size, asked = 9001, [{"logprobs": 3}, {}, {"logprob_ids": [9000, 0, 5, 77]}, {"logprobs": 0}]
    steps, logits = Steps(backend, size, 4), torch.randn(4, size, generator=torch.manual_seed(0)).bfloat16().float() * 3
    for index, options in enumerate(asked):
        steps.add(str(index), PROMPT, SamplingOptions(temperature=2, repetition_penalty=3, **options))
    result = steps.sample(steps.schedule(dict.fromkeys("0123", 4)), logits.clone())
    scores, tokens = result.logprobs.wait(), torch.tensor(result.tokens())[[0, 2, 3]]
    logits = logits[[0, 2, 3]]
    assert result.logprob_starts[:4] == [0, 1, 1, 2]
    assert torch.equal(scores.ids[:, :1], tokens)
    assert torch.equal(logits[0, scores.ids[0, 1:4].long()], logits[0].topk(3).values)
    assert scores.ids[1, 1:].tolist() == [9000, 0, 5, 77]
    torch.testing.assert_close(scores.values, logits.log_softmax(1).gather(1, scores.ids.long()))
    assert torch.equal(scores.ranks, (logits >= logits.gather(1, tokens)).sum(1))


@pytest.mark.parametrize("backend", ["static", "cuda", "npu"])
@on_backend
def test_broken_logits_fail_their_own_request_and_give_valid_tokens(backend):
    steps, logits = Steps(backend, 300, 5, count_nans=True), torch.randn(5, 300)
    logits[0, 7:9], logits[1], logits[2, 5], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    for key in "01234":
        steps.add(key, PROMPT, SamplingOptions(temperature=1, top_k=9, top_p=0.5, min_p=0.1, presence_penalty=1))
    result = steps.sample(steps.schedule(dict.fromkeys("01234", 4)), logits)
    assert {index: failure.nans for index, failure in result.failures().items()} == {0: 2, 1: 300, 2: 0, 3: 0}
    assert all(0 <= token < 300 for (token,) in result.tokens())


@pytest.mark.parametrize("size", [20_000, slow(20_001)])
def test_cuda_truncates_and_draws_as_the_reference_does_over_many_blocks(size):
    """bfloat16 logits have many ties. One row has fewer finite logits than its top-k, and one a huge bias."""
    logits = (torch.randn(8, size + 4, generator=torch.manual_seed(0)) * 3).bfloat16().float()[:, :size]
    logits[5, 3:], logits[6, 17], logits[7] = -torch.inf, 1e30, torch.linspace(0, -900, size)
    top_k = torch.tensor([5, size, 50, size, 3000, 9, 4, 15_000])
    top_p, min_p = torch.tensor([[0.5, 1, 1, 0.9, 0.6, 0.99, 1, 1], [0, 0, 0, 0, 1e-3, 0, 0, 0]])
    choice = Choice(torch.arange(8) / 4, top_k, top_p, min_p, (torch.arange(8) - 3) * 7**21, torch.arange(8) << 14)
    expected, cuda = logits.clone(), CudaBackend(None)
    cuda.truncate(logits, choice)
    REFERENCE.truncate(expected, choice)
    assert torch.equal(logits, expected)
    assert torch.equal(cuda.pick(logits, choice), REFERENCE.pick(expected, choice))


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize("backend", ["npu"])
@on_backend
def test_ascends_noise_gives_the_softmax(backend, varying):
    """The likely tokens lie in one block of noise and across blocks. Successive draws must be independent too."""
    count, logits = 60_000, torch.full((300,), -6.0)
    logits[[0, 1, 2, 127, 128, 129, 256, 299]] = torch.tensor([1.0, 0.5, -2, 0, 1, -1, 0.3, -0.5])
    numbers, fixed = np.arange(count), np.full(count, 7)
    seeds, positions = (numbers, fixed) if varying == "seed" else (fixed, numbers)
    tokens, chances = draw(backend, logits.repeat(count, 1), seeds, positions), logits.softmax(0)
    assert_drawn_from(tokens, chances)
    assert_drawn_from(tokens[::2] * 300 + tokens[1::2], torch.outer(chances, chances).flatten())
    assert torch.equal(draw(backend, logits.repeat(500, 1), seeds[-500:], positions[-500:], known=False), tokens[-500:])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["npu"])
@on_backend
def test_ascends_noise_reaches_a_long_tail(backend):
    """Each token of the tail has a probability of 2e-7, which is far less than one over the rows of a table."""
    size, rows, logits = 100_000, 250, torch.zeros(100_000)
    logits[12_345] = np.log(5e6)
    batches = (np.arange(first, first + rows) for first in range(0, 30_000, rows))
    tokens = torch.cat([draw(backend, logits.repeat(rows, 1), seeds, seeds % 9) for seeds in batches])
    columns = torch.where(tokens == 12_345, 32, tokens % 32)
    assert_drawn_from(columns, torch.tensor([*[size / 32] * 32, 5e6]) / (size + 5e6))
