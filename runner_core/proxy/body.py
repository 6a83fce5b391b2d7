"""Reading a client's request: what is dropped from it, and whether it can change servers."""

from typing import Any

from runner_core.handback import HANDED_BACK
from runner_core.proxy.errors import Json, RequestError

MAX_CHOICES = 128
OURS_TO_SET = ("kv_transfer_params", "ec_transfer_params", "runner_")
GREEDY_BELOW = 1e-5  # vLLM's threshold for the temperature
LEAST = {"n": 1, "max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 0}
# The options that the proxy reads or replaces, with the types that it understands.
TYPES = {
    **dict.fromkeys((*LEAST, "seed"), (int,)),
    **dict.fromkeys(("stream", "return_token_ids", "include_reasoning", "ignore_eos"), (bool,)),
    **dict.fromkeys(("vllm_xargs", "stream_options"), (dict,)),
    **dict.fromkeys(("prompt", "stop"), (str, list)),
    "stop_token_ids": (list,),
    "temperature": (int, float),
}


def checked(body: Any) -> Json:
    """The request without transfer and resume parameters, which would let a client aim a server at any address."""
    if not isinstance(body, dict):
        raise RequestError(400, "the request must be a JSON object")
    kept = _without_ours(body)
    if isinstance(kept.get("vllm_xargs"), dict):
        kept["vllm_xargs"] = _without_ours(kept["vllm_xargs"])
    return kept


def _without_ours(options: Json) -> Json:
    return {key: value for key, value in options.items() if not key.startswith(OURS_TO_SET)}


def needs_one_server(body: Json) -> bool:
    given = {key: value for key, value in body.items() if value is not None}
    return _only_vllm_can_judge(given) or _cannot_be_resumed(given)


def _only_vllm_can_judge(given: Json) -> bool:
    """vLLM converts or refuses these. It would not see them in a single choice, or only after a wasted prefill."""
    if any(type(given[key]) not in types for key, types in TYPES.items() if key in given):
        return True
    too_small = any(given[key] < least for key, least in LEAST.items() if key in given)
    stray_options = given.get("stream_options") and not given.get("stream")
    prompt = given.get("prompt")
    mixed_prompts = isinstance(prompt, list) and len({type(part) for part in prompt}) > 1
    greedy_choices = given.get("n", 1) > 1 and given.get("temperature", 1) < GREEDY_BELOW
    return bool(too_small or stray_options or mixed_prompts or greedy_choices)


def _cannot_be_resumed(given: Json) -> bool:
    reads_prompt_logits = given.get("echo") or given.keys() & {"prompt_logprobs", "prompt_logprob_token_ids"}
    hides_tokens = given.get("use_beam_search") or given.get("include_reasoning") is False or "prompt_embeds" in given
    stop = given.get("stop", [])
    stops_like_a_hand_back = HANDED_BACK in ([stop] if isinstance(stop, str) else stop)
    return bool(reads_prompt_logits or hides_tokens or stops_like_a_hand_back)


def single_choices(body: Json) -> list[Json]:
    """One request for each choice, in the order of the choices' indices."""
    prompt, count, seed = body.get("prompt"), body.get("n") or 1, body.get("seed")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = [{"prompt": one} for one in body["prompt"]] if several else [{}]
    if count * len(prompts) > MAX_CHOICES:
        raise RequestError(400, f"n times the number of prompts must be between 1 and {MAX_CHOICES}", param="n")
    return [
        {**body, **one, "n": 1, "seed": None if seed in (None, -1) else body["seed"] + index}  # as vLLM seeds them
        for one in prompts
        for index in range(count)
    ]
