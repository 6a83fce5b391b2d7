"""Each rank computes the keys of its own tokens, and all ranks cache them."""

import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_graph import all_gather
from runner_strategies import Backend, CacheWriter, Group, KVCache, LatentProlog, Sequences


@frozen(eq=False)
class SharingWriter:
    """A `CacheWriter` that all-gathers new keys and values before it writes them."""

    inner: CacheWriter
    backend: Backend
    group: Group

    def _gather_tokens(self, x: Tensor) -> Tensor:
        return all_gather(x, self.group).flatten(0, 1)

    def place(self, sequences: Sequences, positions: Tensor) -> Sequences:
        """Replaces this rank's slots by those of all ranks, in the order in which keys are gathered."""
        return evolve(sequences, slots=self._gather_tokens(sequences.slots))

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        if values is None:
            self.inner.write_kv(cache, self._gather_tokens(keys), None, slots)
        else:
            both = self._gather_tokens(torch.cat([keys.flatten(1), values.flatten(1)], dim=1))
            heads, size = keys.shape[1:]
            keys, values = (part.unflatten(1, (heads, -1)) for part in both.tensor_split([heads * size], dim=1))
            self.inner.write_kv(cache, keys, values, slots)

    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Runs the fused prolog into a scratch cache, and then gathers and writes the keys from there.

        The fused operation does not return its keys; it can only write them to a cache.
        """
        tokens = len(hidden)
        staging, in_order = self.backend.scratch_cache(cache, tokens), torch.arange(tokens, device=hidden.device)
        result = self.inner.latent_prolog(hidden, positions, prolog, staging, in_order)
        self.write_kv(cache, self.backend.read_keys(staging, in_order, 0, tokens), None, slots)
        return result
