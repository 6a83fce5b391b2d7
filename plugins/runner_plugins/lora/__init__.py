"""The `lora` plugin. `layers` has the adapters on the device, and `store` those on the host."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner_plugins.lora.layers import AdaptedLayer
from runner_plugins.lora.store import Adapter, AdapterStore
from runner_strategies import Backend, Batch, EngineTraits, Plugin, hookimpl

NO_SLOT = -1


class LoRA(Plugin):
    """LoRA adapters, of which several and the bare model can share a batch."""

    role = "feature"
    vllm_adapter = "runner_plugins.lora.vllm_adapter"

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self.layers: dict[str, AdaptedLayer] = {}  # by name; `vllm_adapter` fills it
        self.store = AdapterStore()
        self.token_slots = torch.full((engine.most_pass_tokens,), NO_SLOT, dtype=torch.int32, device=backend.device)
        self.pass_tokens = 0
        self._slots: list[Adapter | None] = []
        self._slot_changes = 0

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "lora"

    def make_room(self, slots: int, on_host: int) -> None:
        self._slots, self.store = [None] * slots, AdapterStore(on_host)

    @hookimpl
    def model_inputs(self, batch: Batch, token_ids: Tensor, is_draft: bool) -> None:
        """A drafter runs bare. Its drafts are verified with the adapter, like any others."""
        if is_draft:
            return
        wanted = [self.store.in_use.get(request_id) for request_id in batch.request_ids]
        slot_of = {adapter: self._slot_for(adapter, wanted) for adapter in dict.fromkeys(wanted) if adapter}
        by_request = [slot_of[adapter] if adapter else NO_SLOT for adapter in wanted]
        slots = np.full(len(token_ids), NO_SLOT, dtype=np.int32)
        slots[: batch.num_tokens] = np.repeat(by_request, batch.query_lens)
        self.token_slots[: len(slots)].copy_(self.backend.upload(slots))
        self.pass_tokens = len(slots)

    def _slot_for(self, adapter: Adapter, wanted: list[Adapter | None]) -> int:
        if adapter in self._slots:
            return self._slots.index(adapter)
        # The scheduler puts no more adapters into a batch than there are slots.
        free = [slot for slot, held in enumerate(self._slots) if held is None or held not in wanted]
        slot = min(free, key=lambda each: self.store.last_use(self._slots[each]))
        for name, layer in self.layers.items():
            layer.fill(slot, adapter.matrices.get(name, {}))
        self._slots[slot] = adapter
        self._slot_changes += 1
        return slot

    @hookimpl
    def request_finished(self, request_id: str) -> None:
        self.store.in_use.pop(request_id, None)

    @hookimpl
    def request_added(self, request_id: str) -> None:
        self.store.begin(request_id)

    @hookimpl
    def weights_replaced(self) -> None:
        """The slots are a buffer of the model, and so are empty again. The next pass fills those that it needs."""
        self._slots = [None] * len(self._slots)

    def stats(self) -> dict[str, int]:
        return {"adapters": len(self.store.loaded), "slot_changes": self._slot_changes}
