"""Reports a slot, length or block that is out of range. For speed, kernels only clamp or trust such values."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from runner_core.blame import PluginError
from runner_graph.host import recording
from runner_strategies import Backend, KVCache, LatentProlog, Partial, Scoring, Sequences

UNBOUNDED = -(1 << 63)


class CheckedCache:
    """Stands between the plugins and the backend, as a cache's writer and reader.

    A check waits for the device, so it is made only when `is_due` says so. Inside a graph a check is a callback
    node, which only a host backend has.
    """

    def __init__(self, backend: Backend, plugin: str, pages: Tensor, is_due: Callable[[], bool]) -> None:
        self._backend = backend
        self._plugin = plugin
        self._blocks, _, self._block_size, _ = pages.shape
        self._is_due = is_due

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        """Checks the slots, and calls the backend."""
        self._check_slots("write_kv", slots, len(keys))
        self._backend.write_kv(cache, keys, values, slots)

    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Checks the slots, and calls the backend."""
        self._check_slots("latent_prolog", slots, len(hidden))
        return self._backend.latent_prolog(hidden, positions, prolog, cache, slots)

    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        """Checks the positions and the blocks, and calls the backend."""
        if not 0 <= start <= end <= (capacity := len(blocks) * self._block_size):
            raise PluginError(self._plugin, "read_keys", f"positions {start} to {end} are not within 0 to {capacity}")
        self._check("read_keys", "block", blocks, -1, self._blocks - 1)
        return self._backend.read_keys(cache, blocks, start, end)

    def paged_attention(
        self, query: Tensor, cache: KVCache, sequences: Sequences, scoring: Scoring, **options: Any
    ) -> Partial:
        """Checks the blocks, the lengths and any selected positions, and calls the backend."""
        capacity = self._check_sequences("paged_attention", sequences, len(query))
        if (selected := options.get("selected")) is not None:
            self._check("paged_attention", "selected position", selected, -1, capacity - 1)
        return self._backend.paged_attention(query, cache, sequences, scoring, **options)

    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        """Checks the blocks and the lengths, and calls the backend."""
        self._check_sequences("select_tokens", sequences, len(query))
        self._backend.select_tokens(query, weights, cache, sequences, out, scores)

    def _check_slots(self, operation: str, slots: Tensor, tokens: int) -> None:
        if len(slots) < tokens:
            raise PluginError(self._plugin, operation, f"it gave {len(slots)} slots for {tokens} tokens")
        capacity = max(self._blocks * self._block_size, tokens)  # a scratch cache holds just these tokens
        self._check(operation, "slot", slots, UNBOUNDED, capacity - 1)

    def _check_sequences(self, operation: str, sequences: Sequences, tokens: int) -> int:
        """Returns how many positions the block table covers."""
        capacity = sequences.block_table.shape[1] * self._block_size
        self._check(operation, "block", sequences.block_table, -1, self._blocks - 1)
        self._check(operation, "query start", sequences.query_starts.device, 0, tokens)
        for lengths in filter(None, [sequences.kv_lens, sequences.visible]):
            self._check(operation, "length", lengths.device, 0, capacity)
        return capacity

    def _check(self, operation: str, what: str, values: Tensor, lowest: int, highest: int) -> None:
        def check(values: Tensor) -> None:
            for value in map(int, values.aminmax()) if self._is_due() and values.numel() else ():
                if not lowest <= value <= highest:
                    problem = f"the {what} {value} is out of range; the highest is {highest}"
                    raise PluginError(self._plugin, operation, problem)

        if (graph := recording()) is None:
            check(values)
        elif self._backend.device.type == "cpu":
            graph.add_callback(check, values)
