"""A request that has no answer ends with an error that names the cause, and its neighbours stay right."""

from functools import cache

import pytest
import torch
from transformers import AutoTokenizer
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.scheduler import Scheduler

from fixture_plugins import Scripted
from runner_core.bridge.platforms.host import HostPlatform
from runner_core.handback import REQUEST_FAULT
from support.checkpoints import VOCAB, tiny, with_tokenizer
from support.drafters import served
from support.engines import engine, greedy
from support.oracle import assert_matches, logits_of, prompts
from support.quantized import rewritten

PROMPT, OTHER = prompts(9, 30)
RARE = 1  # in no prompt


def assert_failed(output, cause, tokens=()):
    answer = output.outputs[0]
    assert (answer.finish_reason, list(answer.token_ids)) == ("error", list(tokens))
    assert answer.stop_reason.startswith(REQUEST_FAULT)
    assert cause in answer.stop_reason


@cache
def with_value(checkpoint, tensor, row, value=torch.inf):
    return rewritten(checkpoint, lambda tensors: tensors[tensor][row, :1].fill_(value))


def with_broken_token(checkpoint, token=RARE):
    """Only a request that reads this token gets NaN."""
    return with_value(checkpoint, "model.embed_tokens.weight", token)


def continuation(checkpoint, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(checkpoint, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


class TestOptions:
    @pytest.fixture(scope="class", params=["reference", "cpu"])
    @classmethod
    def e(cls, request):
        folder = with_tokenizer(rewritten(tiny("llama")))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_special_tokens({"eos_token": "<beyond>"})
        tokenizer.save_pretrained(folder)
        with engine(folder, {"backend": request.param}, skip_tokenizer_init=False) as running:
            yield running

    @pytest.mark.parametrize("temperature", [0, 1])
    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"allowed_token_ids": [9], "bad_words": ["\x06"]}, "forbid every token"),
            ({"allowed_token_ids": [9], "logit_bias": {9: -torch.inf}}, "forbid every token"),
            ({"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 3}, "forbid every token"),
            ({"repetition_penalty": 2e-38}, "overflow"),
            ({"bad_words": ["<beyond>"]}, f"bad_words names token {VOCAB}"),
        ],
    )
    def test_impossible_ones_fail_their_request_alone(self, e, options, cause, temperature):
        broken, plain = e.generate([OTHER, PROMPT], [greedy(temperature=temperature, **options), greedy()])
        assert_failed(broken, cause)
        assert_matches(tiny("llama"), [plain, *e.generate([OTHER, PROMPT])])

    @pytest.mark.parametrize("options", [{"repetition_penalty": 1e39}, {"logit_bias": {5: torch.nan}}])
    def test_a_useless_number_is_refused_at_once_and_by_the_worker(self, e, options, monkeypatch):
        [name] = options
        with pytest.raises(VLLMValidationError, match=name):
            e.generate([PROMPT], greedy(**options))
        monkeypatch.setattr(HostPlatform, "validate_request", lambda *_: None)  # as on vLLM's CUDA platform
        broken, plain = e.generate([OTHER, PROMPT], [greedy(**options), greedy()])
        assert_failed(broken, name)
        assert_matches(tiny("llama"), [plain])

    @pytest.mark.parametrize("prompt", [[5, VOCAB], [5, -1], [5, 1 << 40], "a<beyond>"])
    def test_a_prompt_with_a_token_that_the_model_lacks(self, e, prompt):
        with pytest.raises(VLLMValidationError, match="out of vocabulary"):
            e.generate([prompt])

    def test_a_count_must_be_whole(self, e):
        with pytest.raises(VLLMValidationError, match="logprobs must be an integer"):
            e.generate([PROMPT], greedy(logprobs=1.5))

    @pytest.mark.parametrize("place", ["Penalties.rewind", "Penalties.__call__", "PromptScorer.add"])
    def test_an_error_that_no_check_foresaw_is_the_requests_own(self, e, place, monkeypatch):
        monkeypatch.setattr(f"runner_core.sampling.sampler.{place}", lambda *_: 1 / 0)
        broken, plain = e.generate([OTHER, PROMPT], [greedy(presence_penalty=1, prompt_logprobs=1), greedy()])
        assert_failed(broken, "ZeroDivisionError")
        assert_matches(tiny("llama"), [plain])

    def test_min_tokens_with_an_end_that_the_model_lacks(self, e):
        assert_matches(tiny("llama"), e.generate([PROMPT], greedy(3, min_tokens=3, ignore_eos=False)))

    def test_an_infinite_bias_chooses_its_token(self, e):
        assert e.tokens([PROMPT], greedy(3, temperature=0.01, logit_bias={7: torch.inf})) == [[7] * 3]

    @pytest.mark.parametrize("options", [{"seed": 1.5}, {"seed": 1 << 70}, {"max_tokens": 2.5}, {"ignore_eos": "no"}])
    def test_what_cannot_reach_an_engines_process_is_refused(self, e, options, monkeypatch):
        monkeypatch.setitem(vars(envs), "VLLM_ENABLE_V1_MULTIPROCESSING", True)
        with pytest.raises(VLLMValidationError, match=f"{next(iter(options))} is not valid"):
            e.generate([PROMPT], greedy(**options))


@pytest.mark.parametrize(
    ("name", "backend"), [("llama", "reference"), ("deepseek_v3", "cpu"), ("mtp-sfa", "cpu"), ("eagle", "cpu")]
)
def test_an_infinite_weight_fails_those_that_meet_it(name, backend):
    pair, profile = served(name)
    broken = [*OTHER[:20], RARE, *OTHER[20:]]
    with engine(with_broken_token(pair.target), {**profile, "backend": backend}) as e:
        params = [greedy(), greedy(), greedy(temperature=1, top_p=0.5, top_k=9, prompt_logprobs=1)]
        first, plain, second = e.generate([broken, PROMPT, broken], params)
        assert_failed(first, "logits hold NaN")
        assert_failed(second, "logits hold NaN")
        assert_matches(pair.oracle, [plain, *e.generate([OTHER])])


@pytest.mark.parametrize("overlapped", [False, True], ids=["sync", "async"])
def test_the_tokens_before_a_failure_stand(overlapped):
    answer = continuation(tiny("llama"), PROMPT, 3)
    with engine(with_broken_token(tiny("llama"), answer[-1]), async_scheduling=overlapped) as e:
        failing, short = e.generate([PROMPT] * 2, [greedy(logprobs=None), greedy(3, logprobs=None)])  # the graph draws
        assert_failed(failing, "NaN", answer)
        assert (short.outputs[0].finish_reason, list(short.outputs[0].token_ids)) == ("length", answer)

        failing, plain = e.generate([PROMPT, OTHER], [greedy(), greedy(2)])
        assert_failed(failing, "NaN", answer)
        assert_matches(tiny("llama"), [failing, plain])


def only_nines(max_tokens, banned):
    params = greedy(max_tokens, allowed_token_ids=[9])
    params._bad_words_token_ids = [banned]
    return params


@pytest.mark.parametrize("overlapped", [False, True], ids=["sync", "async"])
def test_a_failure_among_the_drafts_of_one_step(overlapped, monkeypatch):
    monkeypatch.setattr(Scripted, "answers", [PROMPT + [9] * 12])
    monkeypatch.setattr(Scripted, "wrong", staticmethod(lambda token: RARE))
    profile = {"strategies": {"proposer": "scripted"}, "plugins": {"scripted": {"adaptive": False}}}
    with engine(tiny("llama"), profile, async_scheduling=overlapped) as e:
        # Nothing may follow the wrong draft, but that is rejected.
        assert e.tokens([PROMPT], only_nines(12, [RARE, 9])) == [[9] * 12]
        assert 0 < e.stats["accepted"] < e.stats["drafted"]

        monkeypatch.setattr(Scripted, "right", staticmethod(lambda position: 99))
        params = [only_nines(12, [9] * 4), only_nines(3, [9] * 4), greedy()]
        failing, short, plain = e.generate([PROMPT, PROMPT, OTHER], params)
        assert_failed(failing, "forbid every token", [9] * 3)
        assert len(failing.outputs[0].logprobs) == 3
        assert short.outputs[0].finish_reason == "length"
        assert_matches(tiny("llama"), [plain])


def test_an_infinite_logit_is_no_answer_even_where_it_is_not_allowed():
    model = with_value(tiny("llama"), "lm_head.weight", 5)
    prompt = next(p for p in prompts(*range(3, 20)) if logits_of(model, p)[-1, 5] == torch.inf)
    with engine(model) as e:
        for output in e.generate([prompt] * 2, [greedy(), greedy(allowed_token_ids=[9])]):
            assert_failed(output, "have inf as their largest")


def test_a_spoilt_prefix_is_not_served_again():
    with engine(tiny("llama"), enable_prefix_caching=True) as e:
        e.generate([OTHER])
        e.poison()
        assert_failed(e.generate([OTHER])[0], "NaN")
        assert_matches(tiny("llama"), e.generate([OTHER]))


class UsersScheduler(Scheduler):
    steps = 0

    def schedule(self, *arguments, **keywords):
        UsersScheduler.steps += 1
        return super().schedule(*arguments, **keywords)


def test_a_users_scheduler_is_extended():
    with engine(with_broken_token(tiny("llama")), scheduler_cls=UsersScheduler, async_scheduling=False) as e:
        assert_failed(e.generate([[RARE]])[0], "NaN")
    assert UsersScheduler.steps


def test_a_scheduler_that_cannot_be_extended_stops_rather_than_answer():
    with engine(with_broken_token(tiny("llama")), scheduler_cls=f"{__name__}.factory", async_scheduling=False) as e:
        assert_matches(tiny("llama"), e.generate([PROMPT]))
        with pytest.raises(RuntimeError, match=r"logits hold NaN.*--scheduler-cls"):
            e.generate([[RARE]])


def factory(**arguments):
    return Scheduler(**arguments)


def test_vllms_count_of_nans(monkeypatch):
    monkeypatch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    with engine(with_value(tiny("llama"), "lm_head.weight", 5, torch.nan), async_scheduling=False) as e:
        e.add("r", PROMPT, greedy(output_kind=RequestOutputKind.DELTA))
        [output] = e.llm.llm_engine.engine_core.get_output().outputs
        assert (output.num_nans_in_logits, output.error.code) == (1, "no_answer")
        e.llm.llm_engine.abort_request(["r"])  # the front end has not seen it end

        monkeypatch.setitem(vars(envs), "VLLM_RAISE_ON_LOGIT_NANS", True)
        with pytest.raises(RuntimeError, match="NaNs detected"):
            e.generate([PROMPT])
