"""The proposers that look their drafts up."""

import pytest
from vllm.v1.core.sched.scheduler import Scheduler

from runner_core.bridge.scheduler.corrections import CorrectedScheduler
from support.checkpoints import tiny
from support.drafters import record_drafts
from support.engines import engine, greedy
from support.oracle import assert_matches, prompts

[PROMPT] = prompts(30)
SAMPLED = {"temperature": 2.0, "seed": 1}  # a text that repeats from one request to the next, and not within itself


def fixed(name, **options):
    return {"strategies": {"proposer": name}, "plugins": {name: {"adaptive": False, **options}}}


def accepted(e, salt=None, prompt=PROMPT):
    """How many drafts were accepted in an answer of 60 tokens."""
    before = e.stats["accepted"]
    e.generate([{"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})], greedy(60, **SAMPLED))
    return e.stats["accepted"] - before


@pytest.mark.parametrize("overlapped", [True, False])
def test_an_earlier_answer_is_drafted_only_under_the_same_salt(overlapped):
    with engine(tiny("llama"), fixed("suffix"), async_scheduling=overlapped) as e:
        first_times = [accepted(e, salt) for salt in ("a", "b", None)]
        assert max(first_times) < 5
        assert min(accepted(e, salt) for salt in ("a", "b", None)) > 50
        assert e.stats["accepted_by_position"][15] > 0


def test_the_text_is_that_without_drafts():
    inputs = prompts(1, 30, 70)
    with engine(tiny("llama"), fixed("suffix")) as e:
        for _ in range(2):
            assert_matches(tiny("llama"), e.generate(inputs, greedy(30)))
        assert e.stats["accepted"] > 60


@pytest.mark.parametrize("setting", ["suffix_decoding_corpus_tokens", "suffix_decoding_max_cached_requests"])
def test_learning_can_be_turned_off(setting):
    with engine(tiny("llama"), fixed("suffix"), speculative_config={setting: 0}) as e:
        assert max(accepted(e), accepted(e)) < 5


def test_old_answers_make_room_for_new_ones():
    with engine(tiny("llama"), fixed("suffix"), speculative_config={"suffix_decoding_corpus_tokens": 512}) as e:
        assert [accepted(e, salt) > 50 for salt in "abacba"] == [False, False, True, False, True, False]
        assert e.stats["plugin_stats"]["suffix"] == {"corpus_capacity": 512}


def test_nothing_is_shared_if_the_scheduler_does_not_pass_salts_on(monkeypatch, caplog):
    monkeypatch.setattr(CorrectedScheduler, "schedule", Scheduler.schedule)
    with engine(tiny("llama"), fixed("suffix")) as e:
        assert max(accepted(e, "a"), accepted(e, "b")) < 5
    assert caplog.text.count("will not learn from earlier requests") == 1


def test_an_answer_is_learnt_whole_after_preemption_and_from_steps_without_drafts():
    setting = {"num_speculative_tokens_per_batch_size": [(1, 1, 16), (2, 8, 0)]}
    inputs = prompts(*[20] * 6, seed=3)
    with engine(tiny("llama"), fixed("suffix"), speculative_config=setting, num_gpu_blocks_override=20) as e:
        e.generate(inputs, greedy(60, **SAMPLED))
        assert e.stats["preemptions"] > 0
        assert min(accepted(e, prompt=prompt) for prompt in inputs) > 50


def test_ngram_drafts_what_followed_the_latest_longest_match():
    def expected(history):
        for length in (4, 3, 2):
            if ends := [end for end in range(length, len(history)) if history[end - length : end] == history[-length:]]:
                return (history[ends[-1] :] * 5)[:5]
        return []

    with engine(tiny("llama"), fixed("ngram", tokens=5, min_match=2, max_match=4), num_gpu_blocks_override=20) as e:
        made = record_drafts(e)
        e.generate(prompts(*[20] * 6), greedy(50, temperature=2.0, allowed_token_ids=list(range(10, 15))))
        assert min(e.stats["preemptions"], e.stats["accepted"]) > 0
    assert [drafts for _, drafts in made] == [expected(history) for history, _ in made]
