"""One layer's weights, as each path wants them."""

from attrs import astuple, evolve, frozen

from runner_strategies import AnyWeight, Backend, LatentProlog, LatentSite, LatentSizes, Prepare, Weight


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


def prepare_weights(site: LatentSite, backend: Backend, prepare: Prepare, *, fused: bool, expands: bool) -> Prepared:
    """Changes nothing in `site`, and keeps of it only what a path reads."""
    sizes = site.sizes
    # Absorbing sums over what the checkpoint's scales run along, so these two are not kept at 8 bits.
    by_head = site.latent_up.dequantized().to(site.dtype).view(sizes.heads, -1, sizes.rank)
    absorb = Weight(by_head[:, : sizes.nope].mT.contiguous(), use="per_head")
    value_up = Weight(by_head[:, sizes.nope :].contiguous(), use="per_head")
    prolog = LatentProlog(
        down=site.down,
        query_norm=site.query_norm,
        query_up=site.query_up,
        absorb=absorb,
        latent_norm=site.latent_norm,
        rotary=site.rotary,
        heads=sizes.heads,
    )
    if fused:
        prolog = backend.prepare_prolog(prolog, prepare)
    else:
        prolog = evolve(prolog, down=prepare(site.down), query_up=prepare(site.query_up), absorb=prepare(absorb))
    expansion = Expansion(prepare(site.down), prepare(site.query_up), prepare(site.latent_up)) if expands else None
    return Prepared(sizes, prolog, prepare(value_up), expansion)
