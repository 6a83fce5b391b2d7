"""Tokens per second through `vllm.LLM`. Imports nothing of ours, so that it can time another runner too."""

import random
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from vllm import LLM, SamplingParams


def _arrivals(
    llm: LLM, prompts: Sequence[list[int]], new_tokens: int, **sampling: Any
) -> Iterator[tuple[float, list[int]]]:
    """Each time that tokens arrive: the time, and how many each request has."""
    params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **{"temperature": 0, **sampling})
    counts = {uuid.uuid4().hex: 0 for _ in prompts}
    for request_id, prompt in zip(counts, prompts, strict=True):
        llm.llm_engine.add_request(request_id, {"type": "token", "prompt_token_ids": prompt}, params)
    while llm.llm_engine.has_unfinished_requests():
        outputs: Sequence[Any] = llm.llm_engine.step()
        counts.update((output.request_id, len(output.outputs[0].token_ids)) for output in outputs)
        if outputs:
            yield time.perf_counter(), list(counts.values())


def decode_rate(llm: LLM, prompts: Sequence[list[int]], new_tokens: int, **sampling: Any) -> float:
    """From when every request has a token until just before the first one ends, so the batch is always full."""
    arrivals = _arrivals(llm, prompts, new_tokens, **sampling)
    full = [(at, sum(counts)) for at, counts in arrivals if min(counts) > 0 and max(counts) < new_tokens]
    if len(full) < 2:
        raise ValueError(f"{len(prompts)} requests never decoded together; ask for fewer, or for more new tokens")
    return (full[-1][1] - full[0][1]) / (full[-1][0] - full[0][0])


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """New each time, so that the prefix cache does not know them."""
    return [random.choices(range(llm.llm_engine.model_config.get_vocab_size()), k=length) for _ in range(count)]


def measure(llm: LLM, batch_sizes: Sequence[int], prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """Prefill is pooled over the sizes."""
    rates, prefill_seconds = {}, 0.0
    for requests in batch_sizes:
        prompts, started = random_prompts(llm, requests, prompt_tokens), time.perf_counter()
        list(_arrivals(llm, prompts, 1))
        prefill_seconds += time.perf_counter() - started
        rates[f"decode, {requests}"] = decode_rate(llm, prompts, new_tokens)
    return {**rates, "prefill": sum(batch_sizes) * prompt_tokens / prefill_seconds}
