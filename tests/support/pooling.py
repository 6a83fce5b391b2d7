"""Tiny checkpoints that pool, and comparing their results."""

from functools import cache

import torch
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModel

from support.checkpoints import BASE, randomize, save, tiny, with_tokenizer
from support.oracle import prompts, reference_model
from support.quantized import rewritten

POOLING = {"runner": "pooling", "skip_tokenizer_init": False}
TEXTS = prompts(75, 1, 9, 40)


@cache
def random_encoder(model_type, builder=AutoModel, **changes):
    config = AutoConfig.for_model(model_type, **BASE | changes)
    model = randomize(builder.from_config(config, attn_implementation="eager", dtype=torch.float32))
    return model, with_tokenizer(save(model))


@cache
def decoder(family):
    return with_tokenizer(rewritten(tiny(family)))


def pooled(e, task, texts=TEXTS):
    outputs = e.llm.encode([{"prompt_token_ids": text} for text in texts], pooling_task=task, use_tqdm=False)
    return [output.outputs.data for output in outputs]


@torch.no_grad()
def assert_all_close(results, expected_of, texts=TEXTS):
    for result, text in zip(results, texts, strict=True):
        torch.testing.assert_close(result, expected_of(torch.tensor([text])), atol=2e-4, rtol=0)


def last_state_of(checkpoint):
    return lambda tokens: normalize(reference_model(checkpoint).model(tokens).last_hidden_state[0, -1], dim=0)
