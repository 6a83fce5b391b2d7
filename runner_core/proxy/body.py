"""Inspects a client's request body: what to remove from it, and whether it can move between servers."""

from typing import Any

from runner_core.handback import HANDED_BACK
from runner_core.proxy.errors import Json, RequestError

MAX_CHOICES = 128
RESERVED_PREFIXES = ("kv_transfer_params", "ec_transfer_params", "runner_")
GREEDY_BELOW = 1e-5  # vLLM's threshold for the temperature
MINIMUMS = {"n": 1, "max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 0}
# The options that the proxy reads or replaces, with the types that it understands.
TYPES = {
    **dict.fromkeys((*MINIMUMS, "seed"), (int,)),
    **dict.fromkeys(("stream", "return_token_ids", "include_reasoning", "ignore_eos"), (bool,)),
    **dict.fromkeys(("vllm_xargs", "stream_options"), (dict,)),
    **dict.fromkeys(("prompt", "stop"), (str, list)),
    "stop_token_ids": (list,),
    "temperature": (int, float),
}


def sanitized(body: Any) -> Json:
    """Returns the body without transfer and resume parameters.

    With those, a client could make a server connect to any address.
    """
    if not isinstance(body, dict):
        raise RequestError(400, "the request must be a JSON object")
    kept = _without_reserved(body)
    if isinstance(kept.get("vllm_xargs"), dict):
        kept["vllm_xargs"] = _without_reserved(kept["vllm_xargs"])
    return kept


def _without_reserved(options: Json) -> Json:
    return {key: value for key, value in options.items() if not key.startswith(RESERVED_PREFIXES)}


def needs_one_server(body: Json) -> bool:
    """Whether a single server must answer this request, with no KV transfer."""
    given = {key: value for key, value in body.items() if value is not None}
    return _is_irregular(given) or _cannot_be_resumed(given)


def _is_irregular(given: Json) -> bool:
    """Whether the request has options that vLLM would convert or refuse.

    Such a request must reach vLLM unchanged. Splitting it into choices would hide some mistakes, and others would show
    only after a wasted prefill.
    """
    if any(type(given[key]) not in types for key, types in TYPES.items() if key in given):
        return True
    too_small = any(given[key] < minimum for key, minimum in MINIMUMS.items() if key in given)
    stray_options = given.get("stream_options") and not given.get("stream")
    prompt = given.get("prompt")
    mixed_prompts = isinstance(prompt, list) and len({type(part) for part in prompt}) > 1
    greedy_choices = given.get("n", 1) > 1 and given.get("temperature", 1) < GREEDY_BELOW
    return bool(too_small or stray_options or mixed_prompts or greedy_choices)


def _cannot_be_resumed(given: Json) -> bool:
    """Whether the request needs the prompt's logits, hides its token ids, or could be mistaken for a hand-back."""
    reads_prompt_logits = given.get("echo") or given.keys() & {"prompt_logprobs", "prompt_logprob_token_ids"}
    hides_tokens = given.get("use_beam_search") or given.get("include_reasoning") is False or "prompt_embeds" in given
    stop = given.get("stop", [])
    stops_like_a_hand_back = HANDED_BACK in ([stop] if isinstance(stop, str) else stop)
    return bool(reads_prompt_logits or hides_tokens or stops_like_a_hand_back)


def single_choices(body: Json) -> list[Json]:
    """Returns one request for each choice of each prompt, in the order of the choices' indices."""
    prompt, count, seed = body.get("prompt"), body.get("n") or 1, body.get("seed")
    has_several_prompts = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = [{"prompt": each} for each in body["prompt"]] if has_several_prompts else [{}]
    if count * len(prompts) > MAX_CHOICES:
        raise RequestError(400, f"n times the number of prompts must be between 1 and {MAX_CHOICES}", param="n")
    # vLLM gives choice i of a prompt the seed `seed + i`, and takes -1 to mean no seed.
    return [
        {**body, **prompt_field, "n": 1, "seed": None if seed in (None, -1) else body["seed"] + index}
        for prompt_field in prompts
        for index in range(count)
    ]
