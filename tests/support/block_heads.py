"""A seeded DFlash or DSpark head, computed from transformers' Qwen3 layers without a cache."""

from functools import lru_cache

import torch
from torch import nn

from support.checkpoints import VOCAB, random_model, randomize
from support.oracle import reference_model

MASK_TOKEN = 7
TARGET_LAYERS = [0, 1]  # whose outputs it reads


class BlockHead:
    """With `window`, its first layer has a sliding window and is causal, unless `causal` says otherwise for all."""

    def __init__(
        self, from_anchor=False, markov_rank=0, reduced=False, window=None, causal=None, head_dim=16, biased=True
    ):
        self.proposer = "dspark" if markov_rank else "dflash"
        self._from_anchor, self._rank, self._window, self._causal = from_anchor, markov_rank, window, causal
        self._biased = biased  # False leaves the table out of the logits
        self._donor = random_model("qwen3", seed=5, head_dim=head_dim).model
        self.config = self._donor.config
        self._kept = torch.arange(1, VOCAB, 2) if reduced else torch.arange(VOCAB)
        own = {"fc": nn.Linear(128, 64, bias=False), "hidden_norm": type(self._donor.norm)(64)}
        if reduced:
            own["lm_head"] = nn.Linear(64, len(self._kept), bias=False)
        if markov_rank:
            table, back = nn.Embedding(VOCAB, markov_rank), nn.Linear(markov_rank, len(self._kept), bias=False)
            own["markov_head"] = nn.ModuleDict({"markov_w1": table, "markov_w2": back})
        self._own = randomize(nn.ModuleDict(own), seed=6)
        self._block = lru_cache(maxsize=1)(self._block)

    def tensors(self):
        tensors = self._donor.state_dict() | self._own.state_dict()
        del tensors["embed_tokens.weight"]
        return tensors | ({"d2t": self._kept - torch.arange(len(self._kept))} if "lm_head" in self._own else {})

    def keys(self):
        """What config.json has beside the layers' sizes."""
        own = {"mask_token_id": MASK_TOKEN, "target_layer_ids": TARGET_LAYERS, "sample_from_anchor": self._from_anchor}
        keys = {"draft_vocab_size": len(self._kept)}
        if self._window:
            keys |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": self._window}
            keys |= {"use_sliding_window": True}
        if self._rank:
            return keys | own | {"architectures": ["Qwen3DSparkModel"], "markov_rank": self._rank}
        own |= {} if self._causal is None else {"causal": self._causal}
        return keys | {"architectures": ["DFlashDraftModel"], "dflash_config": own}

    def _mask(self, index, length):
        window = self._window if index == 0 else None
        is_causal = bool(window) if self._causal is None else self._causal
        keys = torch.arange(length)
        last = keys[:, None] if is_causal else torch.full((length, 1), length - 1)
        is_seen = (keys <= last) & (keys > last - (window or length))
        return torch.zeros(length, length).masked_fill(~is_seen, -torch.inf)[None, None]

    def _block(self, target, history, width):
        """The context's states go through each attention layer beside the block, and only the block's results count."""
        model, known = reference_model(target), len(history) - 1
        states = model.model(torch.tensor([history[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
        context = self._own.hidden_norm(self._own.fc(torch.cat([states[layer + 1] for layer in TARGET_LAYERS], dim=2)))
        hidden = model.get_input_embeddings()(torch.tensor([[history[-1], *[MASK_TOKEN] * (width - 1)]]))
        angles = self._donor.rotary_emb(hidden, torch.arange(known + width)[None])
        for index, layer in enumerate(self._donor.layers):
            both = torch.cat([context, layer.input_layernorm(hidden)], dim=1)
            hidden = hidden + layer.self_attn(both, angles, self._mask(index, known + width))[0][:, known:]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return getattr(self._own, "lm_head", model.lm_head)(self._donor.norm(hidden))[0]

    @torch.no_grad()
    def next_logits(self, target, tokens, history, drafts):
        first = int(not self._from_anchor)
        logits = self._block(target, tuple(history), first + tokens)[first + len(drafts)]
        if self._rank and self._biased:
            markov = self._own.markov_head
            logits = logits + markov.markov_w2(markov.markov_w1.weight[(history + drafts)[-1]])
        return torch.full((VOCAB,), -torch.inf).index_copy(0, self._kept, logits)
