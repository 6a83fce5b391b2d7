"""Every sampling option, against transformers' logits and a plain restatement of the option."""

import json
from collections import Counter

import msgspec
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from runner_core.bridge.step.requests import DONE_BY_THE_ENGINE, SAMPLED_HERE, validate
from support.checkpoints import SMOLLM, VOCAB, tiny
from support.engines import FEW_GRAPHS, engine, greedy
from support.oracle import assert_matches, logits_of, output_logits, prompts
from support.statistics import assert_drawn_from

PROMPT = prompts(9)[0]


def truncated(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    logits = MinPLogitsWarper(min_p)(None, logits / temperature)
    return TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or VOCAB)(None, logits))


class TestTinyModel:
    @pytest.fixture(scope="class", params=["reference", "cpu"])
    @classmethod
    def e(cls, request):
        options = {"max_logprobs": -1, "enable_trace_replay": True, "max_num_seqs": 64}
        with engine(tiny("llama"), {"backend": request.param}, **options) as running:
            yield running

    def assert_greedy_after(self, e, change, **options):
        """`change(logits, output so far)` restates the option. A plain request shares the batch."""
        output, plain = e.generate([PROMPT, PROMPT], [greedy(30, **options), greedy(30)])
        tokens = list(output.outputs[0].token_ids)
        for position, logits in enumerate(output_logits(tiny("llama"), output)):
            change(logits, tokens[:position])
            assert tokens[position] == logits.argmax()
        assert tokens != list(plain.outputs[0].token_ids)
        assert_matches(tiny("llama"), [plain])
        return tokens

    @pytest.mark.parametrize(
        ("presence", "frequency", "repetition"), [(1.5, 0, 1), (0, -0.4, 1), (0, 0, 1.8), (-1.0, 0.5, 0.8)]
    )
    def test_penalties(self, e, presence, frequency, repetition):
        def change(logits, output):
            for token in {*PROMPT, *output}:
                logits[token] *= 1 / repetition if logits[token] > 0 else repetition
            for token, count in Counter(output).items():
                logits[token] -= presence + frequency * count

        options = {"presence_penalty": presence, "frequency_penalty": frequency, "repetition_penalty": repetition}
        self.assert_greedy_after(e, change, **options)

    def test_logit_bias(self, e):
        def change(logits, _):
            logits[7] += 3.5
            logits[first] -= 100

        first = e.tokens([PROMPT])[0][0]
        self.assert_greedy_after(e, change, logit_bias={7: 3.5, first: -100})

    def test_allowed_ids(self, e):
        def change(logits, _):
            logits[[token for token in range(VOCAB) if token not in (5, 50, 150)]] = -torch.inf

        self.assert_greedy_after(e, change, allowed_token_ids=[5, 50, 150])

    def test_min_tokens(self, e):
        eager_to_stop = {"logit_bias": {9: 100}, "stop_token_ids": [9], "ignore_eos": False}
        short, long = e.tokens([PROMPT] * 2, [greedy(**eager_to_stop), greedy(min_tokens=5, **eager_to_stop)])
        assert (short, long.index(9), len(long)) == ([9], 5, 6)

    @pytest.mark.parametrize(
        "options",
        [{}, {"top_k": 6}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 30, "top_p": 0.8, "min_p": 0.02}],
        ids=str,
    )
    def test_draws_follow_the_truncated_distribution(self, e, options):
        params = SamplingParams(n=600, seed=1, temperature=0.7, max_tokens=1, **options)
        drawn = [completion.token_ids[0] for completion in e.generate([PROMPT[:2]], params)[0].outputs]
        assert_drawn_from(drawn, truncated(logits_of(tiny("llama"), PROMPT[:2])[-1:], 0.7, **options)[0].softmax(-1))

    def test_a_seed_fixes_the_text_whatever_else_runs(self, e):
        def seeded(seed):
            return greedy(20, temperature=1.0, top_p=0.95, seed=seed)

        long = prompts(100)[0]
        alone = e.tokens([long], seeded(-7))[0]
        batch = e.tokens(
            [PROMPT, long, long, long, long], [greedy(), seeded(-7), seeded(8), seeded(None), seeded(None)]
        )
        assert batch[1] == alone
        assert len({tuple(tokens) for tokens in batch}) == 5

    def test_logprobs_of_different_widths_share_a_batch(self, e):
        asked = [
            greedy(logprobs=0),
            greedy(logprobs=None),
            greedy(logprobs=-1),
            greedy(logprobs=None, logprob_token_ids=[4, 99]),
        ]
        none, absent, every, chosen = e.generate(prompts(4, 5, 6, 7), asked)
        assert_matches(tiny("llama"), [none, every, chosen])
        assert absent.outputs[0].logprobs is None
        assert (len(none.outputs[0].logprobs[0]), len(every.outputs[0].logprobs[0])) == (1, VOCAB)
        assert set(chosen.outputs[0].logprobs[0]) == {4, 99, chosen.outputs[0].token_ids[0]}

    @pytest.mark.parametrize("start", [None, 70])
    def test_prompt_logprobs_across_chunks(self, e, start):
        prompt = prompts(150)[0]
        output = e.generate([PROMPT, prompt], [greedy(), greedy(prompt_logprobs=2, prompt_logprob_start=start)])[1]
        expected = logits_of(tiny("llama"), prompt).log_softmax(-1)[start or 0 : -1]
        reported = [entry for entry in output.prompt_logprobs if entry]
        for row, token, entries in zip(expected, prompt[(start or 0) + 1 :], reported, strict=True):
            assert set(entries) == {token, *row.topk(2).indices.tolist()}
            assert entries[token].logprob == pytest.approx(row[token].item(), abs=1e-3)
            assert entries[token].rank == (row >= row[token]).sum()

    def test_prompt_logprobs_of_chosen_ids(self, e):
        prompt, ids = prompts(100)[0], [[position, 7] for position in range(88)] + [[5]]
        output = e.generate([prompt], greedy(prompt_logprob_token_ids=ids, prompt_logprob_start=10))[0]
        expected = logits_of(tiny("llama"), prompt).log_softmax(-1)[10:-1].gather(1, torch.tensor([*ids[:-1], [5, 0]]))
        expected[-1, 1] = -torch.inf
        torch.testing.assert_close(torch.as_tensor(output.prompt_token_id_logprobs), expected, atol=1e-3, rtol=0)

    def test_trace_replay_reports_the_models_own_logprobs(self, e):
        output = e.generate([PROMPT], greedy(trace_decode_token_ids=[11, 12, 13]))[0]
        assert list(output.outputs[0].token_ids) == [11, 12, 13]
        expected = output_logits(tiny("llama"), output).log_softmax(-1)[2, 13].item()
        assert output.outputs[0].logprobs[2][13].logprob == pytest.approx(expected, abs=1e-3)

    def test_an_option_we_cannot_honour_fails_that_request_only(self, e):
        with pytest.raises(VLLMValidationError, match="does not support watermarking"):
            validate(greedy(watermarking=True))
        assert_matches(tiny("llama"), e.generate([PROMPT]))


def test_every_field_of_sampling_params_is_accounted_for():
    public = {field.name for field in msgspec.structs.fields(SamplingParams) if not field.name.startswith("_")}
    assert public - set(SAMPLED_HERE) - DONE_BY_THE_ENGINE == {"watermarking"}


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_logprobs_modes_and_masked_ids(mode):
    masked = logits_of(tiny("llama"), PROMPT)[-1].argmax().item()
    with engine(tiny("llama"), logprobs_mode=mode, masked_token_ids=[masked]) as e:
        reported = e.generate([PROMPT], greedy(1, temperature=0.5, top_k=4, seed=0))[0].outputs[0].logprobs[0]
    expected = logits_of(tiny("llama"), PROMPT)[-1:].index_fill(1, torch.tensor([masked]), -torch.inf)
    expected = truncated(expected, 0.5, top_k=4)[0] if mode.startswith("processed") else expected[0]
    expected = expected.log_softmax(-1) if mode.endswith("logprobs") else expected
    assert [entry.logprob for entry in reported.values()] == pytest.approx(expected[list(reported)].tolist(), abs=1e-3)
    assert masked not in reported


class TestText:
    @pytest.fixture(scope="class", params=[True, False], ids=["async", "sync"])
    @classmethod
    def e(cls, request):
        reasoning = ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str=" Enough.</think>")
        flags = {"dtype": "bfloat16", "reasoning_config": reasoning, "async_scheduling": request.param}
        with engine(SMOLLM, FEW_GRAPHS, **flags) as running:
            yield running

    def text(self, e, prompt, **options):
        return e.generate([prompt], greedy(**options))[0].outputs[0].text

    def test_bad_words_of_one_token_and_of_several(self, e):
        prompt = "The most famous tower in Paris is the"
        assert self.text(e, prompt).startswith(" Eiffel Tower")
        assert self.text(e, prompt, bad_words=["Eiffel Tower"]).startswith(" Eiffel")
        assert "Eiffel Tower" not in self.text(e, prompt, bad_words=["Eiffel Tower", "zebra"])
        assert " Paris" in self.text(e, "The capital of France is")
        assert " Paris" not in self.text(e, "The capital of France is", bad_words=["Paris"])

    def test_stop_string(self, e):
        assert self.text(e, "1, 2, 3, 4,", max_tokens=30, stop=["8"]) == " 5, 6, 7, "

    @pytest.mark.parametrize("budget", [0, 5])
    def test_thinking_budget_forces_the_ending_once(self, e, budget):
        ending = e.llm.get_tokenizer().encode(" Enough.</think>", add_special_tokens=False)
        free, limited = e.tokens(["Why?\n<think>"] * 2, [greedy(20), greedy(20, thinking_token_budget=budget)])
        assert limited[: budget + len(ending)] == free[:budget] + ending
        assert limited[budget + len(ending) :][: len(ending)] != ending

    def test_structured_output_beside_free_text(self, e):
        schema = {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}, "large": {"type": "boolean"}},
            "required": ["city", "large"],
            "additionalProperties": False,
        }
        constraints = StructuredOutputsParams(json=schema), None, StructuredOutputsParams(regex="[A-F]{3}-[0-9]{2}")
        asked = [greedy(40, ignore_eos=False, structured_outputs=constraint) for constraint in constraints]
        record, free, code = (output.outputs[0].text for output in e.generate(["The capital of France is"] * 3, asked))
        assert json.loads(record)["city"] in ("Oslo", "Lima")
        assert free.startswith(" Paris")
        assert code[:3].isupper()
        assert code[4:].isdigit()

    def test_min_tokens_yields_to_a_finished_grammar(self, e):
        choice = StructuredOutputsParams(choice=["yes", "no"])
        assert self.text(e, "Is water wet?", min_tokens=8, ignore_eos=False, structured_outputs=choice) in ("yes", "no")
