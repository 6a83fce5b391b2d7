"""A layer for each kind of recurrent site. Each finds the pass's `StateSlots` in its slot."""

from typing import Any

from torch import Tensor

from runner_strategies import Backend, CacheLayer, DeltaSite, StateSpaceSite


class ConvLayer(CacheLayer):
    def __init__(self, site: Any, backend: Backend) -> None:
        super().__init__(site.name)
        self._site = site
        self._backend = backend

    def bind(self, pages: Tensor) -> None:
        self._windows, *self._states = self._site.lay_out(pages)

    def attend(self, x: Tensor, *_: Tensor) -> Tensor:
        return self._backend.causal_conv(x, self._site.conv, self._windows, self.slot.value)


class DeltaLayer(ConvLayer):
    _site: DeltaSite

    def attend(self, x: Tensor, *gates: Tensor) -> Tensor:
        site, (a, b) = self._site, gates
        keys = site.key_heads * site.key_size
        query, key, value = super().attend(x).tensor_split([keys, 2 * keys], dim=1)
        query, key = (part.unflatten(1, (site.key_heads, -1)) for part in (query, key))
        value = value.unflatten(1, (site.value_heads, -1))
        return self._backend.delta_rule(query, key, value, a, b, site.gates, self._states[0], self.slot.value)


class StateSpaceLayer(ConvLayer):
    _site: StateSpaceSite

    def attend(self, x: Tensor, *steps: Tensor) -> Tensor:
        site, [dt] = self._site, steps
        inner, shared = site.heads * site.head_size, site.groups * site.state_size
        x, b, c = super().attend(x).split([inner, shared, shared], dim=1)
        b, c = (part.unflatten(1, (site.groups, -1)) for part in (b, c))
        x = x.unflatten(1, (site.heads, -1))
        return self._backend.state_space(x, dt, b, c, site.space, self._states[0], self.slot.value)
