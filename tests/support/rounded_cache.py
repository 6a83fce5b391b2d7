"""transformers with a cache that rounds what it stores, as an 8-bit KV cache does."""

from functools import cache

import torch
from torch import nn
from transformers import DynamicCache

from support.oracle import reference_model


def _by_token(dtype, largest):
    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / largest
        return ((x / scale).to(dtype).float() if dtype.is_floating_point else (x / scale).round()) * scale

    return rounded


ROUNDINGS = {
    "fp8": lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    "fp8_per_token_head": _by_token(torch.float8_e4m3fn, 448),
    "int8_per_token_head": _by_token(torch.int8, 127),
}


class RoundingCache(DynamicCache):
    """A latent model gives it the latent and the rope key."""

    def __init__(self, config, rounded, skipped):
        super().__init__(config=config)
        self.rounding_of = lambda layer: (lambda x: x) if layer in skipped else rounded

    def update(self, keys, values, layer, *rest, **options):
        return super().update(*map(self.rounding_of(layer), (keys, values)), layer, *rest, **options)

    def update_indexer(self, keys, layer):
        return super().update_indexer(self.rounding_of(layer)(keys), layer)


class WithRoundingCache(nn.Module):
    def __init__(self, checkpoint, kind, skipped):
        super().__init__()
        self.model, self.rounded, self.skipped = reference_model(checkpoint), ROUNDINGS[kind], skipped

    def forward(self, tokens, use_cache):
        return self.model(tokens, past_key_values=RoundingCache(self.model.config, self.rounded, self.skipped))


@cache
def with_rounded_cache(checkpoint, kind, skipped=()):
    """An oracle that stands in for a checkpoint."""
    return WithRoundingCache(checkpoint, kind, skipped)
