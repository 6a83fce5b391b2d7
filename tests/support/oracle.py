"""What transformers says, for each request alone and without a cache."""

import random
from functools import lru_cache

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from support.checkpoints import VOCAB, config_class


@lru_cache(maxsize=3)
def reference_model(checkpoint, dtype=torch.float32):
    """Wherever this file takes a checkpoint, a model will do as well."""
    if isinstance(checkpoint, torch.nn.Module):
        return checkpoint
    config = config_class(PreTrainedConfig.get_config_dict(checkpoint)[0]["model_type"]).from_pretrained(checkpoint)
    return AutoModelForCausalLM.from_pretrained(
        checkpoint, config=config, dtype=dtype, attn_implementation="eager"
    ).eval()


@lru_cache(maxsize=64)  # the cases of one test often ask about the same texts
@torch.no_grad()
def _logits(checkpoint, tokens, dtype):
    return reference_model(checkpoint, dtype)(torch.tensor([tokens]), use_cache=False).logits[0].float()


def logits_of(checkpoint, tokens, dtype=torch.float32):
    return _logits(checkpoint, tuple(tokens), dtype).clone()


def output_logits(checkpoint, output, dtype=torch.float32):
    """[output tokens, vocabulary]: the logits from which each output token should have come."""
    prompt = list(output.prompt_token_ids)
    return logits_of(checkpoint, prompt + list(output.outputs[0].token_ids), dtype)[len(prompt) - 1 : -1]


def assert_matches(checkpoint, outputs, tolerance=1e-3, greedy=True):
    """Every reported logprob agrees. With `greedy`, every token is also the likeliest given those before it."""
    assert outputs
    for output in outputs:
        assert output.outputs[0].token_ids, output.outputs[0].stop_reason
        expected, completion = output_logits(checkpoint, output).log_softmax(-1), output.outputs[0]
        assert not greedy or list(completion.token_ids) == expected.argmax(-1).tolist()
        assert len(completion.logprobs) == len(expected) > 0
        for row, reported in zip(expected, completion.logprobs, strict=True):
            assert [entry.logprob for entry in reported.values()] == pytest.approx(
                row[list(reported)].tolist(), abs=tolerance
            )


def logprob_errors(checkpoint, outputs):
    """Of every reported logprob."""
    errors = []
    for output in outputs:
        assert output.outputs[0].token_ids, output.outputs[0].stop_reason
        rows = zip(output_logits(checkpoint, output).log_softmax(-1), output.outputs[0].logprobs, strict=True)
        errors += [entry.logprob - row[token] for row, reported in rows for token, entry in reported.items()]
    return torch.tensor(errors)


def assert_rounds_like(rounding, unrounded, outputs):
    """The outputs are far nearer to those of the oracle that rounds than to those of the one that does not.

    They cannot be equal to it: the last bit of a sum sometimes decides which way a value is rounded.
    """
    near, far = (logprob_errors(oracle, outputs).abs().median() for oracle in (rounding, unrounded))
    assert near < far / 4


def errors_against_float32(model, outputs, dtype):
    """Errors of the likeliest tokens' logprobs: ours, and transformers' in the same type."""
    ours, theirs = [], []
    for output in outputs:
        exact, rounded = (output_logits(model, output, kind).log_softmax(-1) for kind in (torch.float32, dtype))
        for position, reported in enumerate(output.outputs[0].logprobs):
            ours += [entry.logprob - exact[position, token] for token, entry in reported.items()]
            theirs += (rounded - exact)[position, list(reported)].tolist()
    return torch.tensor(ours), torch.tensor(theirs)


def assert_as_close_as_transformers(model, outputs, dtype, factor=2.0):
    ours, theirs = errors_against_float32(model, outputs, dtype)
    assert ours.square().mean().sqrt() < factor * theirs.square().mean().sqrt()


def prompts(*lengths, seed=0, vocab=VOCAB):
    rng = random.Random(seed)
    return [[rng.randrange(3, vocab) for _ in range(length)] for length in lengths]
