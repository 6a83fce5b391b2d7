"""Trains Eagle3, DFlash and DSpark heads for a Llama-shaped target, with the models and losses of `speculators`.

That package has its own pins, so the speculation benchmark runs this file in a process of its own.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from speculators.losses import resolve_loss_config
from speculators.models import DFlashDraftModel, DSparkDraftModel, Eagle3DraftModel
from transformers import AutoConfig, AutoModel, LlamaConfig, Qwen3Config

# Where the processor has bfloat16 products, they are four times as fast. Elsewhere they are slower.
DTYPE = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
LAYERS = [12, 24, 31]  # the heads read the residual stream after this many of the target's layers
DRAFT_VOCABULARY = 6144
TEXTS_IN_A_STEP = 4
LEARNING_RATE = 1.5e-3
PROMPT_TOKENS_KEPT = 16  # those before are the system prompt, which is the same in every text
BLOCK_HEAD = {"block_size": 5, "mask_token_id": 3}
# Each head's class, the configuration of its layer, its own settings, and those of a training step.
HEADS = {
    "eagle3": (Eagle3DraftModel, LlamaConfig, {"norm_before_residual": True, "fc_norm": True}, {"ttt_steps": 2}),
    "dflash": (DFlashDraftModel, Qwen3Config, BLOCK_HEAD, {"max_anchors": 160}),
    "dspark": (DSparkDraftModel, Qwen3Config, BLOCK_HEAD | {"block_size": 3, "markov_rank": 64}, {"max_anchors": 256}),
}


@torch.no_grad()
def target_states(target, texts):
    """For each text, [tokens, 4, width]: the states that a head reads, and those before the target's last norm."""
    model, last, found = AutoModel.from_pretrained(target, dtype=DTYPE), [], []
    model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    for start in range(0, len(texts), 8):
        part = [torch.tensor(prompt + answer) for prompt, answer in texts[start : start + 8]]
        states = model(torch.nn.utils.rnn.pad_sequence(part, True), output_hidden_states=True, use_cache=False)
        stacked = torch.stack([*(states.hidden_states[layer] for layer in LAYERS), last.pop()], dim=2).bfloat16()
        found += [each[: len(tokens)].clone() for each, tokens in zip(stacked, part, strict=True)]
    return found


def new_head(name, target, texts):
    """A head of one narrow layer, over the tokens that are most common in the answers."""
    kind, layer_kind, own, step = HEADS[name]
    sizes = AutoConfig.from_pretrained(target).to_dict()
    shared = "vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rope_parameters"
    layer = layer_kind(**{key: sizes[key] for key in shared}, num_hidden_layers=1, intermediate_size=1280)
    counts = Counter(token for _, answer in texts for token in answer)
    kept = torch.tensor(sorted(sorted(range(layer.vocab_size), key=lambda token: -counts[token])[:DRAFT_VOCABULARY]))
    return kind.from_training_args(
        layer,
        t2d=torch.zeros(layer.vocab_size, dtype=torch.bool).index_fill(0, kept, True),
        d2t=kept - torch.arange(len(kept)),
        draft_vocab_size=len(kept),
        verifier_name_or_path=target,
        target_layer_ids=LAYERS,
        draft_attn_impl="sdpa",
        **own,
        **step,
    ).float()


def packed(name, examples):
    """Several texts in one row, as `speculators` takes them."""
    fields = []
    for document, ((prompt, answer), states) in enumerate(examples):
        tokens, first = torch.tensor(prompt + answer), max(len(prompt) - PROMPT_TOKENS_KEPT, 1)
        positions = torch.arange(first, len(tokens))
        read = positions - 1 if name == "eagle3" else positions  # Eagle pairs a token with the state before it
        fields.append(
            {
                "input_ids": tokens[positions],
                "position_ids": positions,
                "hidden_states": states[read, :-1].flatten(1).float(),
                "verifier_last_hidden_states": states[positions, -1].float(),
                "loss_mask": positions >= len(prompt),
                "document_ids": torch.full_like(positions, document),
            }
        )
    return {key: torch.cat([each[key] for each in fields])[None] for key in fields[0]}


def train(name, target, texts, states, epochs):
    torch.manual_seed(0)
    head, examples, shuffler = new_head(name, target, texts), list(zip(texts, states, strict=True)), random.Random(0)
    order = [example for _ in range(epochs) for example in shuffler.sample(examples, len(examples))]
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.05, betas=(0.9, 0.95), fused=True)
    settings, started = {"loss_config": resolve_loss_config("kl_div", "eager"), **HEADS[name][3]}, time.monotonic()
    if name == "dspark":
        settings["tv_loss_fn"] = resolve_loss_config("tv", "eager")["tv"][0]
    for step, first in enumerate(range(0, len(order), TEXTS_IN_A_STEP)):
        progress = first / len(order)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(30 * progress + 0.02, 1 - progress)
        with torch.autocast("cpu", enabled=torch.bfloat16 == DTYPE):
            _, loss, _ = head(**packed(name, order[first : first + TEXTS_IN_A_STEP]), **settings)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if step % 50 == 0:
            seconds = time.monotonic() - started
            print(f"{name}: {progress:.0%} after {seconds:.0f} s, loss {loss.item():.2f}", file=sys.stderr)
    return head


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("folder", type=Path, help="has answers.json, a list of [prompt, answer] in token ids")
    parser.add_argument("head", choices=HEADS)
    parser.add_argument("--epochs", type=int, required=True)
    options = parser.parse_args()
    texts, stored = json.loads((options.folder / "answers.json").read_text()), options.folder / "states.pt"
    if not stored.exists():
        torch.save(target_states(options.target, texts), stored)
    head = train(options.head, options.target, texts, torch.load(stored), options.epochs)
    head.bfloat16().save_pretrained(options.folder / options.head)


if __name__ == "__main__":
    main()
