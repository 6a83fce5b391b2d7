"""One layer's weights, as absorbed attention and expanded attention want them."""

from functools import partial

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_strategies import AnyWeight, Backend, LatentProlog, LatentSite, LatentSizes, Prepare, Weight


@frozen(eq=False, kw_only=True)
class Expansion(LatentProlog):
    """Expanded prefill's own prolog. It is never fused, so its weights follow the profile's packing policy."""

    latent_up: AnyWeight
    """Latent -> each head's nope key and value."""


@frozen(eq=False)
class Prepared:
    """A layer's weights, ready for the backend."""

    sizes: LatentSizes
    """The layer's sizes on this rank."""
    prolog: LatentProlog
    """The prolog of a step that expands no request."""
    value_up: AnyWeight
    """For each head, latent -> value."""
    expansion: Expansion | None
    """None in a layer that never expands."""

    @property
    def prefill_only_bytes(self) -> int:
        """The memory that dropping `expansion` frees."""
        if self.expansion is None:
            return 0
        weights = self.expansion.down, self.expansion.query_up, self.expansion.latent_up
        own = [weight for weight in weights if weight not in (self.prolog.down, self.prolog.query_up)]
        return sum(tensor.nbytes for weight in own for tensor in weight.tensors)


def _by_head(latent_up: Weight, sizes: LatentSizes, dtype: torch.dtype) -> Tensor:
    """[heads, nope + value, rank]. It is dequantised, because absorbing sums over outputs whose scales differ."""
    return latent_up.as_matrix().to(dtype).view(sizes.heads, -1, sizes.rank)


def _absorb(latent_up: Weight, sizes: LatentSizes, dtype: torch.dtype) -> Weight:
    return Weight(_by_head(latent_up, sizes, dtype)[:, : sizes.nope].mT.contiguous(), use="per_head")


def _value_up(latent_up: Weight, sizes: LatentSizes, dtype: torch.dtype) -> Weight:
    return Weight(_by_head(latent_up, sizes, dtype)[:, sizes.nope :].contiguous(), use="per_head")


def can_fuse(site: LatentSite, backend: Backend) -> bool:
    """A vendor's fused prolog has no place for LoRA adapters."""
    return site.adapters is None or backend.honours(Backend.latent_prolog, "adapters")


def prepare_weights(site: LatentSite, backend: Backend, prepare: Prepare, *, fused: bool, expands: bool) -> Prepared:
    """Derives and packs the weights that the layer will read. `site` is not changed, and may be freed afterwards."""
    sizes = site.sizes
    absorb, value_up = (
        site.latent_up.derive(partial(step, sizes=sizes, dtype=site.dtype)) for step in (_absorb, _value_up)
    )
    prolog = LatentProlog(
        down=site.down,
        query_norm=site.query_norm and site.query_norm.prepared_for(site.dtype),
        query_up=site.query_up,
        absorb=absorb,
        latent_norm=site.latent_norm.prepared_for(site.dtype),
        rotary=site.rotary,
        heads=sizes.heads,
        down_bias=site.down_bias,
        query_up_bias=site.query_up_bias,
        adapters=site.adapters,
    )
    if fused and can_fuse(site, backend):
        prolog = backend.prepare_prolog(prolog, prepare)
    else:
        prolog = evolve(prolog, down=prepare(site.down), query_up=prepare(site.query_up), absorb=prepare(absorb))
    expansion = None
    if expands:
        expansion = Expansion(
            down=prepare(site.down),
            query_norm=prolog.query_norm,
            query_up=prepare(site.query_up),
            absorb=prolog.absorb,
            latent_norm=prolog.latent_norm,
            rotary=prolog.rotary,
            heads=sizes.heads,
            down_bias=site.down_bias,
            query_up_bias=site.query_up_bias,
            adapters=site.adapters,
            # Absorbed attention cannot round the latents for this product, and both ways must give one result.
            latent_up=prepare(site.latent_up.derive(partial(evolve, input_quantization=None))),
        )
    return Prepared(sizes, prolog, prepare(value_up), expansion)
