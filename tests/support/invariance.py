"""Serves the same requests in many ways, and finds those whose results differ in any bit."""

import random

from support.engines import greedy
from support.oracle import prompts

NEW_TOKENS = 14
WAYS_TO_SAMPLE = (
    {},
    {"temperature": 2.0, "seed": 11},  # the shared noise makes a random drafter agree with its target
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"temperature": 1.0, "seed": 5, "logprobs": None},  # alone, it is drawn inside the graph
)


def bits_of(logprobs):
    return [{token: (each.logprob.hex(), each.rank) for token, each in step.items()} for step in logprobs or ()]


def result_of(output):
    return list(output.outputs[0].token_ids), bits_of(output.outputs[0].logprobs)


class Trial:
    """Seeded requests, some with a prefix in common, and what each gets when it is alone in a fresh cache."""

    def __init__(self, e, seed=0, adapters=(None,)):
        self.random = random.Random(seed)
        common, *tails = prompts(130, *(self.random.randint(1, 60) for _ in range(7)), seed=seed)
        self.prompts = [common[: self.random.randint(70, 130)] + tail for tail in tails[:4]] + tails[4:]
        self.params = [greedy(NEW_TOKENS, **WAYS_TO_SAMPLE[i % len(WAYS_TO_SAMPLE)]) for i in range(len(tails))]
        self.adapters = [adapters[i % len(adapters)] for i in range(len(tails))]
        self.expected = []
        for prompt, params, adapter in zip(self.prompts, self.params, self.adapters, strict=True):
            e.llm.reset_prefix_cache()
            self.expected += map(result_of, e.generate([prompt], params, lora_request=adapter))

    def differing(self, e):
        """The requests that get another result when they arrive in a random order, at random steps."""
        outputs = []
        for i in self.random.sample(range(len(self.prompts)), len(self.prompts)):
            prompt = {"type": "token", "prompt_token_ids": self.prompts[i]}
            e.llm.llm_engine.add_request(str(i), prompt, self.params[i], lora_request=self.adapters[i])
            outputs += e.step(self.random.choice([0, 0, 1, 3]))
        outputs += e.drain()
        assert len(outputs) == len(self.prompts)
        self.cached_tokens = sum(output.num_cached_tokens for output in outputs)
        return [each.request_id for each in outputs if result_of(each) != self.expected[int(each.request_id)]]

    def scored_differently(self, e):
        """The requests whose answers get other logprobs when one batch scores them all by prefill."""
        texts = [prompt + tokens for prompt, (tokens, _) in zip(self.prompts, self.expected, strict=True)]
        outputs = e.generate(texts, greedy(1, prompt_logprobs=3), lora_request=self.adapters)
        scores = (bits_of(output.prompt_logprobs[-NEW_TOKENS:]) for output in outputs)
        return [i for i, scored in enumerate(scores) if self.expected[i][1] and scored != self.expected[i][1]]
