"""The matrix's second table: models that take images or pool, in each layout."""

from itertools import cycle, product

import torch
from torch.nn.functional import normalize

from support.checkpoints import tiny
from support.images import IMAGE_FLAGS, assert_answers_match, tiny_vision
from support.matrix import AXES, EQUAL, LAYOUTS, refusal_in
from support.oracle import reference_model
from support.pooling import POOLING, TEXTS, assert_all_close, decoder, pooled, random_encoder
from support.ranks import apart, spread

MODELS = {
    "images: Qwen3-VL": "qwen3_vl",
    "images: Qwen3.5": "qwen3_5",
    "images: Gemma 3": "gemma3",
    "pooling: `gqa`": "llama_mqa",
    "pooling: `mla`": "deepseek_v3",
    "pooling: BERT": "bert",
}
# Replicas of a dense model share nothing.
OWN_LAYOUTS = [name for name in LAYOUTS if "DP" not in name]


def other_cells():
    varied = zip(cycle(AXES["graph mode"]), cycle([False, False, True, True]), strict=False)
    pairs = zip(product(MODELS, OWN_LAYOUTS), varied, strict=False)
    return [
        dict(zip(("model", "parallelism", "graph mode", "async"), pair + rest, strict=True)) for pair, rest in pairs
    ]


def _pooling(family):
    """The checkpoint, and the embedding that transformers gives for a text."""
    if family == "bert":
        model, checkpoint = random_encoder(family)
        return checkpoint, lambda tokens: normalize(model(tokens).last_hidden_state[0, 0], dim=0)
    return decoder(family), lambda tokens: normalize(reference_model(tiny(family)).model(tokens)[0][0, -1], dim=0)


@apart
@torch.no_grad()
def other_outcome(cell):
    """As `outcome`."""
    family, sizes, flags = MODELS[cell["model"]], LAYOUTS[cell["parallelism"]], {"async_scheduling": cell["async"]}
    profile = {"graph": {"mode": cell["graph mode"], "sizes": [4], "token_sizes": [64]}}
    try:
        if cell["model"].startswith("images"):
            with spread(
                tiny_vision(family).checkpoint, profile, sizes, **flags, **IMAGE_FLAGS | {"max_num_batched_tokens": 64}
            ) as e:
                assert_answers_match(e, tiny_vision(family))
        else:
            checkpoint, expected_of = _pooling(family)
            flags |= {"max_num_batched_tokens": 256} if family == "bert" else {}
            with spread(checkpoint, profile, sizes, **flags, **POOLING) as e:
                assert_all_close(pooled(e, "embed", TEXTS), expected_of)
    except (ValueError, RuntimeError) as error:
        return refusal_in(error)
    return EQUAL
