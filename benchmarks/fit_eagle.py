"""Fits a one-layer Eagle head to a Llama-shaped target, on text that the target wrote."""

import random
import time

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

TEXTS_IN_A_STEP = 4


class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([LlamaDecoderLayer(config, 0)])
        self.layers[0].input_layernorm = nn.Identity()

    def forward(self, embeddings, features, rotary):
        hidden = self.fc(torch.cat([embeddings, features], dim=-1))
        return self.layers[0](hidden, position_embeddings=rotary(hidden, torch.arange(hidden.shape[1])[None]))


def fit(target_name, texts, folder, seconds):
    """Trains a head for `seconds`, and saves it in `folder`. `texts` are lists of token ids, all of the same length."""
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(target_name, dtype=torch.float32).requires_grad_(False)
    tokens = torch.tensor(texts)
    features = torch.cat([target.model(part, use_cache=False).last_hidden_state for part in tokens.split(8)])
    # The loss covers only the tokens that occur in the texts, which makes a step several times cheaper.
    seen, labels = tokens.unique(return_inverse=True)
    vocabulary = target.lm_head.weight[seen]
    config = LlamaConfig(**{**target.config.to_dict(), "num_hidden_layers": 1}, attn_implementation="sdpa")
    head, scale = Head(config), 1 / target.model.embed_tokens.weight.std()
    optimizer, started = torch.optim.AdamW(head.parameters(), weight_decay=0.1, betas=(0.9, 0.95)), time.monotonic()
    while (progress := (time.monotonic() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 2e-3 * min(20 * progress + 0.01, 1 - progress)
        batch = random.sample(range(len(texts)), TEXTS_IN_A_STEP)
        before = features[batch, :-2]
        # Add noise, because later drafts start from the head's own output, which is less exact than the target's.
        noisy = before + 0.3 * torch.randn_like(before)
        predicted = head(target.model.embed_tokens(tokens[batch, 1:-1]) * scale, noisy, target.model.rotary_emb)
        loss = nn.functional.smooth_l1_loss(predicted, features[batch, 1:-1])
        loss += 0.1 * nn.functional.cross_entropy((predicted @ vocabulary.T).flatten(0, 1), labels[batch, 2:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
    head.fc.weight.data[:, : config.hidden_size] *= scale
    config.save_pretrained(folder)
    save_file({name: tensor.bfloat16() for name, tensor in head.state_dict().items()}, folder / "model.safetensors")
