"""Tokens per second through `vllm.LLM`. Imports nothing of ours, so that it can time another runner too."""

import random
import time
from collections.abc import Sequence

from vllm import LLM, SamplingParams
from vllm.inputs import TokensPrompt


def seconds(llm: LLM, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    """Prompts are random each time, so that the prefix cache never helps."""
    vocabulary = range(llm.llm_engine.model_config.get_vocab_size())
    prompts = [TokensPrompt(prompt_token_ids=random.choices(vocabulary, k=prompt_tokens)) for _ in range(requests)]
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started


def measure(llm: LLM, batch_sizes: Sequence[int], prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """Decode time is a whole run less a run that stops at the first token. Prefill is pooled over the sizes."""
    rates, prefill = {}, 0.0
    for requests in batch_sizes:
        first, whole = (seconds(llm, requests, prompt_tokens, count) for count in (1, new_tokens))
        rates[f"decode, {requests}"] = requests * (new_tokens - 1) / (whole - first)
        prefill += first
    return {**rates, "prefill": sum(batch_sizes) * prompt_tokens / prefill}
