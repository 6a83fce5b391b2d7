"""Driving one of vLLM's KV connectors around each step."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized, get_kv_transfer_group, kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.utils import copy_kv_blocks
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput

NIXL_NICENESS = 15


def _native_threads() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()} - {t.native_id for t in threading.enumerate()}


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
    before = _native_threads()
    with _device_index_zero():
        ensure_kv_transfer_initialized(config, plan)
    if "Nixl" in str(config.kv_transfer_config):
        # NIXL's progress thread polls without pause, and would take a whole core from the model.
        for thread in _native_threads() - before:
            os.setpriority(os.PRIO_PROCESS, thread, NIXL_NICENESS)
    return get_kv_transfer_group()


def _receiving(metadata: Any) -> Iterator[str]:
    for part in getattr(metadata, "metadata", None) or ():  # A MultiConnector nests its children's metadata.
        yield from _receiving(part)
    for key, value in (getattr(metadata, "reqs_to_recv", None) or {}).items():
        yield from value if isinstance(value, Mapping) else [key]  # Mooncake groups them by sender


def receiving_requests(output: SchedulerOutput) -> set[str]:
    """Requests whose cache starts to arrive in this step."""
    requests = set(_receiving(output.kv_connector_metadata))
    if output.has_sync_kv_loads:  # A connector that loads within the step does not name the requests.
        requests.update(new.req_id for new in output.scheduled_new_reqs if new.num_computed_tokens)
    return requests


class NoConnector:
    """Stands in for the connector of an engine that transfers no KV cache."""

    def before_step(self, output: SchedulerOutput) -> None:
        """Starts the step's loads, and waits for those that the forward pass needs."""

    def after_step(self) -> KVConnectorOutput | None:
        """Saves what the step wrote, and reports finished transfers to the scheduler."""
        return None

    def handshake(self) -> Any:
        """What another server needs in order to reach this rank's cache."""
        return None

    def shutdown(self) -> None:
        """Ends the connector's threads and connections."""


class Connector(NoConnector):
    """Loads all layers before the forward pass and saves them after drafting, so graphs hold no connector calls."""

    def __init__(self, config: VllmConfig, plan: KVCacheConfig, pages: dict[str, Tensor]) -> None:
        for name, layer in config.compilation_config.static_forward_context.items():
            if name in pages:
                layer.bind_kv_cache(pages[name])
        self._config = config
        self._pages = {name: pages[name] for name in config.compilation_config.static_forward_context if name in pages}
        self._metadata: dict[str, Any] = dict.fromkeys(pages, ())  # Connectors skip a step without metadata.
        self._connector = _create(config, plan)
        self._connector.register_kv_caches(self._pages)
        self._connector.set_host_xfer_buffer_ops(copy_kv_blocks)

    def handshake(self) -> Any:
        return self._connector.get_handshake_metadata()

    def shutdown(self) -> None:
        if kv_transfer_state._KV_CONNECTOR_AGENT is self._connector:
            kv_transfer_state._KV_CONNECTOR_AGENT = None
        self._connector.shutdown()

    def before_step(self, output: SchedulerOutput) -> None:
        self._step, connector = output, self._connector
        assert output.kv_connector_metadata is not None
        connector.handle_preemptions(output.kv_connector_metadata)
        connector.bind_connector_metadata(output.kv_connector_metadata)
        context = create_forward_context(self._metadata if output.num_scheduled_tokens else None, self._config)
        with override_forward_context(context):
            connector.start_load_kv(context)
        for name in self._pages if output.num_scheduled_tokens else ():
            connector.wait_for_layer_load(name)

    def after_step(self) -> KVConnectorOutput:
        connector = self._connector
        for name, pages in self._pages.items() if self._step.num_scheduled_tokens else ():
            connector.save_kv_layer(name, pages, self._metadata[name])
        connector.finish_forward()
        connector.wait_for_save()
        results = connector.get_transfer_results(self._step.finished_req_ids)
        output = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_cache_events=connector.get_kv_connector_kv_cache_events(),
        )
        connector.clear_connector_metadata()
        return output
