"""Runs a tiny checkpoint of one family, and says whether its logprobs are those of transformers."""

import re
import traceback
from dataclasses import dataclass

import torch
from pydantic import ValidationError
from vllm.model_executor.models.transformers.base import Base as TransformersBackend

from runner_strategies import Refusal
from support.engines import engine, greedy, load_class_here
from support.families import checkpoint_of, every_kind_of_layer, families, stretched_rope, tiny_config, tiny_model
from support.oracle import logits_of, prompts

RIGHT, REFUSED, NOT_BUILT, WRONG, CRASHED = "right", "refused", "could not be built", "WRONG", "CRASHED"
TOLERANCE = 1e-3
LENGTHS, NEW_TOKENS = (5, 75), 6  # the longer prompt takes two steps
GRAPHS = {"graph": {"sizes": [2], "token_sizes": [64]}}
# The bridge turns any failure of vLLM's class into a refusal. That names no reason, so here it counts as a crash.
CATCH_ALL = re.compile("vLLM could not load|failed in its first pass")


@dataclass
class Verdict:
    result: str
    detail: str = ""
    code: str = ""  # whose class ran
    callbacks: int | None = None  # the most in one graph


def largest_error(model, outputs):
    """Over the whole vocabulary for each new token, and over the prompt's own tokens."""
    errors = []
    for output in outputs:
        prompt, answer = list(output.prompt_token_ids), output.outputs[0]
        expected = logits_of(model, prompt + list(answer.token_ids)).log_softmax(-1)[:-1]
        for row, reported in zip(expected, [*output.prompt_logprobs[1:], *answer.logprobs], strict=True):
            errors.append(torch.tensor([entry.logprob for entry in reported.values()]) - row[list(reported)])
    return torch.cat(errors).abs().max().item()


def _one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _failure(error, checkpoint):
    traceback.print_exception(error)
    if isinstance(error, ValidationError):  # pydantic wraps what is raised while vLLM's configuration is made
        error = error.errors()[0].get("ctx", {}).get("error", error)
    if isinstance(error, Refusal) and not CATCH_ALL.search(str(error)):
        return Verdict(REFUSED, str(error).replace(checkpoint, "the checkpoint"))
    return Verdict(CRASHED, _one_line(error))


def judge(family, **changes):
    try:
        model = tiny_model(family, **changes)
        assert logits_of(model, prompts(max(LENGTHS) + NEW_TOKENS)[0]).isfinite().all(), "its logits are not finite"
        checkpoint = checkpoint_of(model)
    except Exception as error:  # transformers says so in many ways
        traceback.print_exception(error)
        return Verdict(NOT_BUILT, _one_line(error))
    try:
        load_class_here("TransformersForCausalLM", "TransformersMoEForCausalLM", families()[family])
    except ImportError:
        return Verdict(REFUSED, "vLLM cannot import its class without CUDA's libraries")
    try:
        with engine(checkpoint, GRAPHS, max_model_len=128, max_num_seqs=2, max_logprobs=-1) as e:
            outputs = e.generate(prompts(*LENGTHS), greedy(NEW_TOKENS, logprobs=-1, prompt_logprobs=0))
            code = "transformers" if isinstance(e.worker.get_model(), TransformersBackend) else "vLLM"
            callbacks = e.stats["graph_callbacks"]
        error = largest_error(model, outputs)
    except Exception as error:
        return _failure(error, checkpoint)
    result = (RIGHT, "") if error < TOLERANCE else (WRONG, f"logprobs differ by {error:.2g}")
    return Verdict(*result, code, callbacks)


def verdicts(family):
    """For the family as transformers defines it. If that is right, then also with its rope stretched."""
    layers = every_kind_of_layer(family)
    plain = judge(family, **layers)
    rope = plain.result == RIGHT and stretched_rope(tiny_config(family, **layers))
    return [plain, judge(family, **layers, **rope)] if rope else [plain]
