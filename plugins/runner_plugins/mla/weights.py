"""One layer's weights: as the checkpoint has them, and as each path wants them."""

from typing import Protocol

import torch
from attrs import astuple, frozen

from runner_strategies import AnyWeight, LatentProlog, Norm, Rotary, Weight


class Prepare(Protocol):
    def __call__(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight: ...


@frozen(kw_only=True)
class Sizes:
    heads: int
    rank: int  # of the latent
    plain: int  # of a head's query and key, without the rope part
    rope: int
    value: int


@frozen(eq=False, kw_only=True)
class Originals:
    sizes: Sizes
    dtype: torch.dtype
    down: Weight
    query_norm: Norm | None
    query_up: Weight
    latent_norm: Norm
    latent_up: Weight  # to each head's plain key and value
    rotary: Rotary


@frozen(eq=False)
class Expansion:
    """What only expanded prefill reads."""

    down: AnyWeight
    query_up: AnyWeight
    latent_up: AnyWeight


@frozen(eq=False)
class Prepared:
    sizes: Sizes
    prolog: LatentProlog
    value_up: AnyWeight  # per head: latent to value
    expansion: Expansion | None

    @property
    def prefill_only_bytes(self) -> int:
        weights = astuple(self.expansion, recurse=False) if self.expansion else ()
        own = [weight for weight in weights if weight not in (self.prolog.down, self.prolog.query_up)]
        return sum(tensor.nbytes for weight in own for tensor in (weight.values, weight.scales) if tensor is not None)


def prepare_weights(originals: Originals, prepare: Prepare, *, fused: bool, expands: bool) -> Prepared:
    """Changes nothing in `originals`, and keeps of them only what a path reads."""
    sizes = originals.sizes
    # Absorbing sums over what the checkpoint's scales run along, so these two are not kept at 8 bits.
    by_head = originals.latent_up.dequantized().to(originals.dtype).view(sizes.heads, -1, sizes.rank)
    prolog = LatentProlog(
        down=prepare(originals.down, always_pack=fused),
        query_norm=originals.query_norm,
        query_up=prepare(originals.query_up, always_pack=fused),
        absorb=prepare(Weight(by_head[:, : sizes.plain].mT.contiguous()), always_pack=fused),
        latent_norm=originals.latent_norm,
        rotary=originals.rotary,
        heads=sizes.heads,
    )
    expansion = None
    if expands:
        expansion = Expansion(prepare(originals.down), prepare(originals.query_up), prepare(originals.latent_up))
    return Prepared(sizes, prolog, prepare(Weight(by_head[:, sizes.plain :].contiguous())), expansion)
