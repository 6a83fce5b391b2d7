"""One layer's weights, as each path wants them."""

from attrs import astuple, frozen

from runner_strategies import AnyWeight, LatentProlog, LatentSite, LatentSizes, Prepare, Weight


@frozen(eq=False)
class Expansion:
    """What only expanded prefill reads."""

    down: AnyWeight
    query_up: AnyWeight
    latent_up: AnyWeight


@frozen(eq=False)
class Prepared:
    sizes: LatentSizes
    prolog: LatentProlog
    value_up: AnyWeight  # per head: latent to value
    expansion: Expansion | None

    @property
    def prefill_only_bytes(self) -> int:
        weights = astuple(self.expansion, recurse=False) if self.expansion else ()
        own = [weight for weight in weights if weight not in (self.prolog.down, self.prolog.query_up)]
        return sum(tensor.nbytes for weight in own for tensor in (weight.values, weight.scales) if tensor is not None)


def prepare_weights(site: LatentSite, prepare: Prepare, *, fused: bool, expands: bool) -> Prepared:
    """Changes nothing in `site`, and keeps of it only what a path reads."""
    sizes = site.sizes
    # Absorbing sums over what the checkpoint's scales run along, so these two are not kept at 8 bits.
    by_head = site.latent_up.dequantized().to(site.dtype).view(sizes.heads, -1, sizes.rank)
    prolog = LatentProlog(
        down=prepare(site.down, always_pack=fused),
        query_norm=site.query_norm,
        query_up=prepare(site.query_up, always_pack=fused),
        absorb=prepare(Weight(by_head[:, : sizes.plain].mT.contiguous()), always_pack=fused),
        latent_norm=site.latent_norm,
        rotary=site.rotary,
        heads=sizes.heads,
    )
    expansion = None
    if expands:
        expansion = Expansion(prepare(site.down), prepare(site.query_up), prepare(site.latent_up))
    return Prepared(sizes, prolog, prepare(Weight(by_head[:, sizes.plain :].contiguous())), expansion)
