"""The worker's half of vLLM's offloading connector, for devices that vLLM has no copy engine for."""

import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from runner_plugins.kv_offloading import KVOffloading
from runner_plugins.kv_offloading.store import PageStore
from runner_strategies import Backend, Ints


class BackendWorker(OffloadingWorker):
    """Its copies are queued between the steps' own work, so neither has to wait for the other."""

    def __init__(self, backend: Backend, caches: CanonicalKVCaches, chunks: int, blocks_per_chunk: int) -> None:
        self._stores = [PageStore(backend, each.tensor, chunks * blocks_per_chunk) for each in caches.tensors]
        self._layers_by_group = caches.group_data_refs
        self._blocks_per_chunk = blocks_per_chunk
        self._jobs: list[tuple[TransferResult, list[Callable[[], None]]]] = []

    def _copies(self, pointers: DevicePointers, chunks: Ints) -> Iterator[tuple[PageStore, Ints, Ints]]:
        """For each layer: its store, its blocks on the device, and their places in the store."""
        size, addresses = self._blocks_per_chunk, pointers.ptrs.astype(np.int64)
        for group in iter_pointer_groups(pointers, size):
            own, chunks = chunks[: group.n_chunks].astype(np.int64), chunks[group.n_chunks :]
            places = (own[:, None] * size + np.arange(size)).flatten()[group.skip :][: group.group_size]
            for index, layer in enumerate(self._layers_by_group[group.group_idx]):
                store, first = self._stores[layer.tensor_idx], group.dev_ptr_offset + index * group.group_size
                yield store, store.blocks_at(addresses[first : first + group.group_size]), places

    def _note(self, job: int, pointers: DevicePointers, started: float, completions: list[Callable[[], None]]) -> bool:
        result = TransferResult(job, True, int(pointers.sizes.sum()), time.perf_counter() - started)
        self._jobs.append((result, completions))
        return True

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: Any) -> bool:
        started, copies = time.perf_counter(), self._copies(device_ptrs, dst_spec.block_ids)
        return self._note(job_id, device_ptrs, started, [store.save(*where) for store, *where in copies])

    def submit_load(self, job_id: int, src_spec: Any, device_ptrs: DevicePointers, expedited: bool = False) -> bool:
        started = time.perf_counter()
        for store, blocks, places in self._copies(device_ptrs, src_spec.block_ids):
            store.load(blocks, places)
        return self._note(job_id, device_ptrs, started, [])

    def get_finished(self) -> list[TransferResult]:
        """It is called after a pass has been queued, so the device has work while this waits for earlier copies."""
        jobs, self._jobs = self._jobs, []
        for _, completions in jobs:
            for complete in completions:
                complete()
        return [result for result, _ in jobs]

    def wait(self, job_ids: set[int]) -> None:
        """The device has the copies in its queue already."""

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """See `wait`."""


class BackendOffloadingSpec(CPUOffloadingSpec):
    """vLLM's sizes and eviction, with our worker. vLLM constructs it, so the backend comes by way of the class."""

    backend: ClassVar[Callable[[], Any]]

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        return BackendWorker(type(self).backend(), kv_caches, self.num_chunks, self.blocks_per_chunk)


def _offloading_settings(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    settings = fields.get("kv_connector_extra_config") or {}
    if fields.get("kv_connector") == "OffloadingConnector":
        yield settings
    for child in settings.get("connectors", ()):
        yield from _offloading_settings(child)


def register(plugin: KVOffloading, backend: Backend, config: VllmConfig, **_: Any) -> None:
    for settings in _offloading_settings(vars(config.kv_transfer_config) if config.kv_transfer_config else {}):
        plugin.host_bytes = int(settings.get("cpu_bytes_to_use") or 0) // config.parallel_config.world_size
        name = settings.get("spec_name", CPUOffloadingSpec.__name__)
        if name in (CPUOffloadingSpec.__name__, BackendOffloadingSpec.__name__) and not current_platform.is_cuda():
            BackendOffloadingSpec.backend = weakref.ref(backend)
            settings.update(spec_name=BackendOffloadingSpec.__name__, spec_module_path=__name__)
