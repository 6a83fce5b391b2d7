"""Each rank computes the keys of its own tokens, and all ranks cache them."""

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_graph import all_gather
from runner_strategies import Backend, CacheWriter, Group, KVCache, LatentProlog, Sequences


@frozen(eq=False)
class SharingWriter:
    inner: CacheWriter
    backend: Backend
    group: Group

    def _joined(self, x: Tensor) -> Tensor:
        return all_gather(x, self.group).flatten(0, 1)

    def place(self, sequences: Sequences, positions: Tensor) -> Sequences:
        return evolve(sequences, slots=self._joined(sequences.slots))

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        if values is None:
            self.inner.write_kv(cache, self._joined(keys), None, slots)
        else:
            both, size = self._joined(torch.cat([keys, values], dim=2)), keys.shape[2]
            self.inner.write_kv(cache, both[..., :size], both[..., size:], slots)

    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The fused operation can only write to a cache, so it gets a small one of its own."""
        tokens = len(hidden)
        staging, in_order = self.backend.scratch_cache(cache, tokens), torch.arange(tokens, device=hidden.device)
        result = self.inner.latent_prolog(hidden, positions, prolog, staging, in_order)
        self.write_kv(cache, self.backend.read_keys(staging, in_order, 0, tokens), None, slots)
        return result
