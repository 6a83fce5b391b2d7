"""The toy model's recurrent layer: its seeded parameters, and a plain recomputation of it for one whole text."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from attrs import frozen
from torch import Tensor

from runner_core.conformance.cases import Family
from runner_strategies import Convolution, DeltaGates, DeltaSite, StateSite, StateSpace, StateSpaceSite, Weight

HEADS = 4
WIDTH = 4  # of the convolution


@frozen(eq=False)
class RecurrentPart:
    """What a block has in place of attention."""

    site: StateSite
    projection: Weight
    """From the hidden state to all the inputs of the layer."""
    input_shapes: tuple[tuple[int, ...], ...]
    page_size: int

    def inputs(self, projected: Tensor) -> list[Tensor]:
        """The arguments of the layer's `attend`."""
        parts = projected.split([prod(shape) for shape in self.input_shapes], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.input_shapes, strict=True)]


def config_keys(family: Family, size: int) -> dict[str, Any]:
    """The key by which a real model of the family is known."""
    return {
        "gdn": {"linear_num_value_heads": HEADS},
        "kda": {"linear_num_heads": HEADS},
        "mamba2": {"state_size": size},
        "short_conv": {"conv_L_cache": WIDTH},
    }[family]


def recurrent_part(
    name: str, family: Family, size: int, noise: Callable[..., Tensor], projection: Callable[[int], Weight]
) -> RecurrentPart:
    """A layer whose heads, keys and states all have this size. Some heads remember the whole text."""
    key_heads = {"gdn": HEADS // 2, "kda": HEADS, "mamba2": 1, "short_conv": 0}[family]
    channels, rate = (2 * key_heads + HEADS) * size, -torch.logspace(-2, 0, HEADS)
    stored = [(WIDTH - 1, channels), *([(HEADS, size, size)] if key_heads else [])]

    def lay_out(pages: Tensor) -> tuple[Tensor, ...]:
        parts = pages.flatten(1).split([prod(shape) for shape in stored], dim=1)
        return tuple(part.unflatten(1, shape) for part, shape in zip(parts, stored, strict=True))

    conv = Convolution(noise(WIDTH, channels) / 3, noise(channels) / 5)
    common: dict[str, Any] = {"name": name, "conv": conv, "lay_out": lay_out}
    site, shapes = StateSite(**common), [(channels,)]
    if family == "mamba2":
        space = StateSpace(rate=rate, step_bias=noise(HEADS) - 2 - size / 64, skip=noise(HEADS))
        site = StateSpaceSite(**common, heads=HEADS, head_size=size, groups=1, state_size=size, space=space)
        shapes += [(HEADS,)]
    elif key_heads:
        decays: Any = (HEADS, size) if family == "kda" else (HEADS,)
        gates = DeltaGates(rate=rate, bias=noise(*decays))
        site = DeltaSite(**common, key_heads=key_heads, key_size=size, value_heads=HEADS, value_size=size, gates=gates)
        shapes += [decays, (HEADS,)]
    return RecurrentPart(site, projection(sum(map(prod, shapes))), tuple(shapes), sum(map(prod, stored)))


def _delta_rule(site: DeltaSite, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    query, key, value = x.unflatten(1, (-1, site.key_size)).split([site.key_heads, site.key_heads, HEADS], dim=1)
    query, key = (F.normalize(part, dim=2).repeat_interleave(HEADS // site.key_heads, dim=1) for part in (query, key))
    decays = (F.softplus(a + site.gates.bias).view(len(x), HEADS, -1) * site.gates.rate[:, None]).exp()
    state, results = torch.zeros(HEADS, site.value_size, site.key_size), []
    for q, k, v, decay, strength in zip(query, key, value, decays, b.sigmoid(), strict=True):
        state = state * decay[:, None]
        state = state + torch.einsum("h,hv,hk->hvk", strength, v - torch.einsum("hvk,hk->hv", state, k), k)
        results.append(torch.einsum("hvk,hk->hv", state, q) / site.key_size**0.5)
    return torch.stack(results)


def _state_space(site: StateSpaceSite, x: Tensor, dt: Tensor) -> Tensor:
    """In its quadratic form, which has no state."""
    x, b, c = x.unflatten(1, (-1, site.head_size)).split([HEADS, 1, 1], dim=1)
    steps = F.softplus(dt + site.space.step_bias).T
    so_far = (steps * site.space.rate[:, None]).cumsum(1)
    weights = (so_far[:, :, None] - so_far[:, None]).exp().tril() * (c[:, 0] @ b[:, 0].T) * steps[:, None]
    return torch.einsum("hts,shp->thp", weights, x) + site.space.skip[:, None] * x


def recomputed(part: RecurrentPart, projected: Tensor) -> Tensor:
    """The layer's result for every token of a text."""
    site, (x, *gates) = part.site, part.inputs(projected)
    x = F.silu(F.conv1d(F.pad(x.T, (WIDTH - 1, 0)), site.conv.weight.T[:, None], site.conv.bias, groups=x.shape[1]).T)
    if isinstance(site, DeltaSite):
        return _delta_rule(site, x, *gates)
    return _state_space(site, x, *gates) if isinstance(site, StateSpaceSite) else x
