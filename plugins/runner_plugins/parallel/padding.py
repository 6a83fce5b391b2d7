"""Telling a graph's padding from real tokens, inside the graph."""

from functools import cached_property

import torch
from torch import Tensor

from runner_strategies import ExpertSite, Plugin


class PaddingAware(Plugin):
    """A base for plugins that keep padding away from experts. A subclass's `begin_pass` calls `note_tokens`."""

    @cached_property
    def _real_tokens(self) -> Tensor:
        """Graphs read it at its address. The first use is in a model's eager trial pass."""
        return torch.zeros(1, dtype=torch.int32, device=self.backend.device)

    def note_tokens(self, tokens: int) -> None:
        self._real_tokens.fill_(tokens)

    def without_padding(self, site: ExpertSite, ids: Tensor) -> Tensor:
        return self.backend.drop_padding(ids, self._real_tokens, site.token_share * len(ids))
