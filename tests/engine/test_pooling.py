"""Embeddings, classification and reranking, against transformers."""

import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoModelForSequenceClassification

from support.checkpoints import tiny, with_tokenizer
from support.engines import engine, refused
from support.marks import slow
from support.oracle import reference_model
from support.pooling import POOLING, TEXTS, assert_all_close, decoder, last_state_of, pooled, random_encoder
from support.quantized import rewritten

GRAPHS = {"graph": {"sizes": [4], "token_sizes": [64]}}
WHOLE_TEXTS = {**POOLING, "max_num_batched_tokens": 256}


@pytest.mark.parametrize("family", ["qwen3", slow("deepseek_v3")])
def test_a_decoder_embeds_across_chunks_and_prefix_hits(family):
    with engine(decoder(family), GRAPHS, **POOLING, async_scheduling=True) as e:
        for _ in range(2):
            assert_all_close(pooled(e, "embed"), last_state_of(tiny(family)))
        assert e.stats["pass_tokens"] - e.stats["padding_tokens"] < 2 * sum(map(len, TEXTS))
        assert e.stats["graph_replays"] or family == "deepseek_v3"  # whose prefill is eager by default


def test_every_tokens_state_is_kept_across_chunks():
    with engine(decoder("llama"), GRAPHS, **POOLING, pooler_config={"task": "token_embed"}) as e:
        results = pooled(e, "token_embed")
    assert_all_close(
        results, lambda tokens: normalize(reference_model(tiny("llama")).model(tokens).last_hidden_state[0])
    )


def test_a_decoder_classifies():
    model, checkpoint = random_encoder("qwen3", AutoModelForSequenceClassification, num_labels=3, head_dim=16)
    with engine(checkpoint, GRAPHS, **POOLING) as e:
        assert_all_close(pooled(e, "classify"), lambda tokens: model(tokens).logits[0].softmax(0))


@pytest.mark.parametrize(
    ("family", "profile"),
    [("bert", GRAPHS), slow("bert", {"backend": "reference", "graph": {"mode": "piecewise"}}), slow("roberta", GRAPHS)],
)
def test_an_encoder_embeds_with_one_layers_cache(family, profile):
    model, checkpoint = random_encoder(family)
    with engine(checkpoint, profile, pooler_config={"seq_pooling_type": "MEAN"}, **WHOLE_TEXTS) as e:
        results = pooled(e, "embed") + pooled(e, "embed", TEXTS[1:3])
        assert len(e.worker._access.pages) == 1
        assert e.stats["graph_replays"]
    assert_all_close(results, lambda tokens: normalize(model(tokens).last_hidden_state.mean(1))[0], TEXTS + TEXTS[1:3])


def test_an_encoder_refuses_to_divide_a_text():
    refused("drop --enable-prefix-caching", random_encoder("bert")[1], enable_prefix_caching=True, **WHOLE_TEXTS)


def test_a_result_that_is_not_finite_fails_its_request():
    model = rewritten(tiny("llama"), lambda tensors: tensors["model.embed_tokens.weight"][1].fill_(torch.inf))
    with engine(with_tokenizer(model), enforce_eager=True, **POOLING) as e:
        failed, *others = pooled(e, "embed", [[5, 1], *TEXTS])
    assert failed.numel() == 0
    assert_all_close(others, last_state_of(tiny("llama")))
