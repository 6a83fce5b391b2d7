"""Custom logits processors, by vLLM's interface."""

import pytest

from fixture_processors import favoured
from runner_plugins.logits_processors.vllm_adapter import Texts
from support import drafters
from support.checkpoints import VOCAB, tiny
from support.drafters import HOT, assert_sampled_from
from support.engines import engine, greedy
from support.oracle import assert_matches, logits_of, prompts

PROCESSOR = {"logits_processors": ["fixture_processors:Favouring"]}
BONUS = 4.0


def edited_logits(model, prompt, answer):
    text = prompt + answer
    logits = logits_of(model, text[:-1])
    for length in range(len(prompt), len(text)):
        logits[length - 1, favoured(text[:length], len(prompt), VOCAB)] += BONUS
    return logits


@pytest.fixture(scope="module")
def e():
    with engine(tiny("llama"), **PROCESSOR) as running:
        yield running


def test_only_the_request_that_asks_is_changed(e):
    edited, plain = e.generate(prompts(75, 9), [greedy(extra_args={"bonus": BONUS}), greedy()])
    answer = list(edited.outputs[0].token_ids)
    assert answer == edited_logits(tiny("llama"), prompts(75)[0], answer)[74:].argmax(1).tolist()
    assert answer != e.tokens(prompts(75))[0]
    assert_matches(tiny("llama"), [plain])


@pytest.mark.parametrize(("length", "tokens", "cause"), [(0, 0, "at once"), (12, 3, "later")])
def test_one_that_raises_fails_its_own_request(e, length, tokens, cause):
    params = [greedy(extra_args=extra) for extra in ({"bonus": BONUS, "fail_at": length}, {"bonus": BONUS}, None)]
    failed, edited, plain = e.generate(prompts(9, 9, 5), params)
    assert f"the logits processor Favouring raised KeyError: '{cause}'" in failed.outputs[0].stop_reason
    assert len(failed.outputs[0].token_ids) == tokens
    answer = list(edited.outputs[0].token_ids)
    assert answer == edited_logits(tiny("llama"), edited.prompt_token_ids, answer)[8:].argmax(1).tolist()
    assert_matches(tiny("llama"), [plain])


def test_the_token_table_is_made_after_the_cache_is_sized(e, monkeypatch):
    """`scratch_bytes` counts it. On an accelerator, an earlier table would be missing from the free memory too."""
    plugin, sizes = e.worker.selection.plugins["logits_processors"], []
    allocate = plugin.backend.allocate
    monkeypatch.setattr(plugin.backend, "allocate", lambda size: sizes.append(size) or allocate(size))
    texts = Texts(plugin)
    assert not sizes
    for row in range(2):
        texts.add(row, [1, 2, 3], 3)
    assert sizes == [4 * plugin.engine.max_requests * plugin.engine.max_model_len]


def test_at_draft_positions_and_after_preemption():
    pair, inputs = drafters.eagle(), prompts(1, 40, 30)
    tight = {"num_gpu_blocks_override": 9, "max_model_len": 96, "async_scheduling": True}
    with engine(pair.target, pair.profile(graph={"sizes": [4]}), **PROCESSOR, **tight) as e:
        answers = e.tokens(inputs, greedy(40, extra_args={"bonus": BONUS}, **HOT))
        assert e.stats["accepted"] > 5
        assert e.stats["preemptions"]
    for prompt, answer in zip(inputs, answers, strict=True):
        assert_sampled_from(edited_logits(pair.oracle, prompt, answer), answer, **HOT, tolerance=1e-3)
