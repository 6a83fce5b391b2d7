"""Measures tokens per second through `vllm.LLM`. It imports nothing of ours, so it can time another runner too."""

import random
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from vllm import LLM, SamplingParams


def _arrivals(
    llm: LLM, prompts: Sequence[list[int]], new_tokens: int, cache_salt: str | None = None, **sampling: Any
) -> Iterator[tuple[float, list[int]]]:
    """Runs the prompts. Whenever tokens arrive, yields the time and the number of tokens that each request has."""
    params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **{"temperature": 0, **sampling})
    counts = {uuid.uuid4().hex: 0 for _ in prompts}
    for request_id, prompt in zip(counts, prompts, strict=True):
        request: Any = {"type": "token", "prompt_token_ids": prompt, "cache_salt": cache_salt}
        llm.llm_engine.add_request(request_id, request, params)
    while llm.llm_engine.has_unfinished_requests():
        outputs: Sequence[Any] = llm.llm_engine.step()
        counts.update((output.request_id, len(output.outputs[0].token_ids)) for output in outputs)
        if outputs:
            yield time.perf_counter(), list(counts.values())


def decode_rate(llm: LLM, prompts: Sequence[list[int]], new_tokens: int, **sampling: Any) -> float:
    """Returns decoded tokens per second while the batch is full.

    Timing starts when every request has a token, and stops just before the first request ends.
    """
    arrivals = _arrivals(llm, prompts, new_tokens, **sampling)
    full = [(at, sum(counts)) for at, counts in arrivals if min(counts) > 0 and max(counts) < new_tokens]
    if len(full) < 2:
        raise ValueError(f"{len(prompts)} requests never decoded together; ask for fewer, or for more new tokens")
    (start, tokens_at_start), (end, tokens_at_end) = full[0], full[-1]
    return (tokens_at_end - tokens_at_start) / (end - start)


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """Returns new random prompts on each call, so that they miss the prefix cache."""
    return [random.choices(range(llm.llm_engine.model_config.get_vocab_size()), k=length) for _ in range(count)]


def measure(llm: LLM, batch_sizes: Sequence[int], prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """Returns a decode rate for each batch size, and one prefill rate over all of the sizes."""
    rates, prefill_seconds = {}, 0.0
    for requests in batch_sizes:
        prompts = random_prompts(llm, requests, prompt_tokens)
        started = time.perf_counter()
        list(_arrivals(llm, prompts, 1))
        prefill_seconds += time.perf_counter() - started
        rates[f"decode, {requests}"] = decode_rate(llm, prompts, new_tokens)
    return {**rates, "prefill": sum(batch_sizes) * prompt_tokens / prefill_seconds}
