"""What dense.py gives every engine to do. All engines get the same tokens, from Python's language reference.

An engine has these methods, and a peer's also take its setting as keywords:

- `prefill(prompts)` runs new prompts to their first token, keeps their caches, and returns tokens per second.
- `decode(prompts, steps)` reuses the cache of all but each prompt's last token, or else makes it. Then it times `steps`
  greedy steps of the whole batch, and returns tokens per second.
- `perplexity(prompts)` scores all tokens but the first of each prompt.
- `weight_bytes()` returns the size of the weights.
"""

import random
from functools import cache
from pydoc_data.topics import topics
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from harness import SMALL

WINDOWS, WINDOW_TOKENS = 4, 512
BLOCK_TOKENS = 16  # no engine's prefix cache has smaller blocks


class Row(NamedTuple):
    """One row of the table of rates."""

    requests: int
    prompt_tokens: int
    steps: int = 0  # of decoding in one turn; none for prefill


SHORT_ROWS = {
    "decode, 1 request": Row(1, 128, 48),
    "decode, 8": Row(8, 128, 16),
    "decode, 32": Row(32, 128, 16),
    "prefill, 8 x 128": Row(8, 128),
}
MEMORY_BOUND = "decode, 1 request", "decode, 8"  # these rows are also compared with the bandwidth
LONG_ROWS = {"decode at 4,096": Row(1, 4096, 32), "prefill of 4,096": Row(1, 4096)}


def rows_of(model, bits):
    """The larger models' steps take over twice as long, so their turns have half as many."""
    if model != SMALL:
        return {name: row._replace(steps=row.steps // 2) for name, row in SHORT_ROWS.items()}
    return SHORT_ROWS | LONG_ROWS if bits == 16 else SHORT_ROWS


def prefill_first(rows):
    """Returns the rows in the order in which they run, so that decoding finds its caches."""
    return dict(sorted(rows.items(), key=lambda item: item[1].steps > 0))


@cache
def _text(model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    return tokenizer.encode("\n".join(topics[name] for name in sorted(topics))).ids


def windows(model):
    """Returns the tokens on which perplexity is measured, spread evenly over the text."""
    stride = len(text := _text(model)) // WINDOWS
    return [text[index * stride :][:WINDOW_TOKENS] for index in range(WINDOWS)]


def prompts(model, count, length):
    """Returns passages of `length` tokens and one more. No two share a block, and a larger `count` only adds some."""
    text, rng, by_first_block = _text(model), random.Random(length), {}
    while len(by_first_block) < count:
        passage = text[(start := rng.randrange(len(text) - length)) : start + length + 1]
        by_first_block.setdefault(tuple(passage[:BLOCK_TOKENS]), passage)
    return list(by_first_block.values())


def take_turn(engine, setting, model, row, turn):
    """Returns the engine's rate. Each turn of prefill has new prompts, and decoding goes on from the first of them."""
    if row.steps:
        return engine("decode", prompts=prompts(model, row.requests, row.prompt_tokens), steps=row.steps, **setting)
    new = prompts(model, (turn + 1) * row.requests, row.prompt_tokens)[-row.requests :]
    return engine("prefill", prompts=[prompt[:-1] for prompt in new], **setting)
