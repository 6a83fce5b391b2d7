"""Driving one of vLLM's KV connectors around each step."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import nixl_utils
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group, kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.utils import copy_kv_blocks
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from runner_core.bridge.config.connectors import device_platform
from runner_core.bridge.step.layer_transfers import LayerTransfers
from runner_core.bridge.step.transfers import TransferReport

NIXL_POLL_MICROSECONDS = 10_000


@contextmanager
def _sleeping_nixl_thread() -> Iterator[None]:
    """NIXL's progress thread waits for events, but its Python API sets a timeout of zero, so it takes a whole core."""
    if (agent := nixl_utils.NixlWrapper) is None:  # vLLM's connector says what is missing
        yield
        return
    bindings = sys.modules[agent.__module__].nixlBind
    original = bindings.nixlAgent

    def with_timeout(name: str, settings: Any) -> Any:
        settings.pthrDelay = NIXL_POLL_MICROSECONDS
        return original(name, settings)

    bindings.nixlAgent = with_timeout
    try:
        yield
    finally:
        bindings.nixlAgent = original


@contextmanager
def _device_index_zero() -> Iterator[None]:
    """Mooncake's constructor asks torch for the current accelerator. On a machine without one, torch would raise."""
    original = torch.accelerator.current_device_index
    if not torch.accelerator.is_available():
        torch.accelerator.current_device_index = lambda: 0
    try:
        yield
    finally:
        torch.accelerator.current_device_index = original


def _create(config: VllmConfig, plan: KVCacheConfig) -> KVConnectorBase_V1:
    """Makes the engine's connector, and leaves it as vLLM's global one, where other code may look for it."""
    kv_transfer_state._KV_CONNECTOR_AGENT = None  # Otherwise we would get that of another engine in this process.
    with _device_index_zero(), _sleeping_nixl_thread() if "Nixl" in str(config.kv_transfer_config) else nullcontext():
        ensure_kv_transfer_initialized(config, plan)
    return get_kv_transfer_group()


def _refuse_unequal_tensor_ranks(connector: KVConnectorBase_V1) -> None:
    """Mooncake cuts a page into equal runs of bytes for a peer with more ranks, and takes each run for some heads.

    A server learns its peer's size only at a transfer, so the refusal is added to Mooncake's own check there.
    """
    for child in getattr(connector, "sub_connectors", ()):
        _refuse_unequal_tensor_ranks(child)
    worker: Any = getattr(connector, "connector_worker", None)
    if not hasattr(worker, "_validate_head_resharding_layout") or worker.use_mla:  # every rank has the whole latent
        return

    def refusal(peer_ranks: int, _: object) -> str | None:
        heads = worker.transfer_topo.total_num_kv_heads
        if min(worker.tp_size, heads) == min(peer_ranks, heads):
            return None
        return (
            f"runner-core cannot divide this device's KV pages by head, so prefill and decode servers need the same "
            f"--tensor-parallel-size, not {worker.tp_size} and {peer_ranks}"
        )

    worker._validate_head_resharding_layout = refusal


def _receiving(metadata: Any) -> Iterator[str]:
    for part in getattr(metadata, "metadata", None) or ():  # A MultiConnector nests its children's metadata.
        yield from _receiving(part)
    for key, value in (getattr(metadata, "reqs_to_recv", None) or {}).items():
        yield from value if isinstance(value, Mapping) else [key]  # Mooncake groups them by sender


def receiving_requests(output: SchedulerOutput) -> set[str]:
    """Requests whose cache starts to arrive in this step."""
    if output.kv_connector_metadata is None:
        return set()
    requests = set(_receiving(output.kv_connector_metadata))
    if output.has_sync_kv_loads:  # A connector that loads within the step does not name the requests.
        requests.update(new.req_id for new in output.scheduled_new_reqs if new.num_computed_tokens)
    return requests


class NoConnector:
    """Stands in for the connector of an engine that transfers no KV cache."""

    def allocating(self) -> AbstractContextManager[Any]:
        """For the block that allocates the KV cache. Some transports reach only memory from their own pool."""
        return nullcontext()

    def register(self, pages: dict[str, Tensor]) -> None:
        """Gives the connector each layer's pages."""

    def release_blocks(self, output: SchedulerOutput) -> None:
        """Finishes with the blocks that this step reuses. It comes before anything writes to them."""

    def before_step(self, output: SchedulerOutput) -> None:
        """Starts the step's loads."""

    def after_pass(self) -> None:
        """Waits for the loads that the target's pass has not needed."""

    def after_step(self) -> TransferReport | None:
        """Saves the layers that are not saved yet, and reports finished transfers to the scheduler."""
        return None

    def next_poll_time(self) -> float | None:
        """When `poll` is next due, on the monotonic clock, if it is of any use."""
        return None

    def poll(self) -> None:
        """Adds transfers that have finished to the last step's report, so that the scheduler hears a step sooner."""

    def handshake(self) -> Any:
        """What another server needs in order to reach this rank's cache."""
        return None

    def shutdown(self) -> None:
        """Ends the connector's threads and connections."""


class Connector(NoConnector):
    """Makes a connector's calls in the order that vLLM's own runner does. `layers` makes those for each layer."""

    def __init__(self, config: VllmConfig, plan: KVCacheConfig, layers: LayerTransfers | None = None) -> None:
        self._config = config
        self._layers = layers or LayerTransfers()
        self._connector = _create(config, plan)
        if not device_platform().transfer_splits_heads:
            _refuse_unequal_tensor_ranks(self._connector)
        # A pipeline stage before the last has no output that waits for the device.
        self._polls = self._connector.supports_transfer_polling and config.parallel_config.pipeline_parallel_size == 1
        self._polled: TransferReport | None = None
        self._poll_error: Exception | None = None

    def allocating(self) -> AbstractContextManager[Any]:
        return self._connector.get_mem_pool_context() or nullcontext()

    def register(self, pages: dict[str, Tensor]) -> None:
        layers = self._config.compilation_config.static_forward_context
        self._pages = {name: pages[name] for name in layers if name in pages}
        for name, tensor in self._pages.items():
            layers[name].bind_kv_cache(tensor)
        self._metadata: dict[str, Any] = dict.fromkeys(pages, ())  # Connectors skip a step without metadata.
        self._connector.register_kv_caches(self._pages)
        self._connector.set_host_xfer_buffer_ops(copy_kv_blocks)

    def handshake(self) -> Any:
        return self._connector.get_handshake_metadata()

    def shutdown(self) -> None:
        if kv_transfer_state._KV_CONNECTOR_AGENT is self._connector:
            kv_transfer_state._KV_CONNECTOR_AGENT = None
        self._connector.shutdown()

    def release_blocks(self, output: SchedulerOutput) -> None:
        if self._poll_error:
            raise self._poll_error
        assert output.kv_connector_metadata is not None
        self._connector.handle_preemptions(output.kv_connector_metadata)

    def before_step(self, output: SchedulerOutput) -> None:
        self._step, self._polled, connector = output, None, self._connector
        assert output.kv_connector_metadata is not None
        connector.bind_connector_metadata(output.kv_connector_metadata)
        context = create_forward_context(self._metadata if output.num_scheduled_tokens else None, self._config)
        with override_forward_context(context):
            connector.start_load_kv(context)
        names = list(self._pages) if output.num_scheduled_tokens else []
        self._layers.begin_step(names, connector.wait_for_layer_load, self._save_layer)

    def _save_layer(self, name: str) -> None:
        self._connector.save_kv_layer(name, self._pages[name], self._metadata[name])

    def after_pass(self) -> None:
        self._layers.await_loads()

    def after_step(self) -> TransferReport:
        connector = self._connector
        self._layers.save()
        connector.finish_forward()
        connector.wait_for_save()
        report = TransferReport(connector, self._step.finished_req_ids)
        connector.clear_connector_metadata()
        if self._polls and self._step.has_pending_kv_transfers:
            self._polled = report
        return report

    def next_poll_time(self) -> float | None:
        return self._polled.next_poll_time if self._polled and self._polled.is_open else None

    def poll(self) -> None:
        try:
            if self._polled:
                self._polled.poll()
        except Exception as error:  # Nobody waits for this call, so the next step raises the error.
            self._polled, self._poll_error = None, error
