"""What a step tells the scheduler about KV transfers."""

import threading
import time
from collections.abc import Callable

from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.v1.outputs import KVConnectorOutput

POLL_SECONDS = 0.0005


class TransferReport:
    """Transfers that have finished. Polling adds to it until the step's output is sent, on another thread."""

    def __init__(self, connector: KVConnectorBase_V1, finished_requests: set[str]) -> None:
        self._connector = connector
        self._output = KVConnectorOutput()
        self._lock = threading.Lock()
        self.is_open = True
        self.next_poll_time = 0.0
        self._collect(finished_requests)
        self._collect_metadata()
        self._output.kv_connector_stats = connector.get_kv_connector_stats()
        self._output.kv_cache_events = connector.get_kv_connector_kv_cache_events()
        # The step's tokens may reach the host before its last write to the cache is done. This waits for that write.
        self.wait_for_cache: Callable[[], object] = lambda: None

    def _collect(self, finished_requests: set[str]) -> bool:
        """Adds the connector's results, and returns whether it had any."""
        output, results = self._output, self._connector.get_transfer_results(finished_requests)
        invalid_blocks = self._connector.get_block_ids_with_load_errors()
        output.finished_sending = {*(output.finished_sending or ()), *results.finished_sending} or None
        output.finished_recving = {*(output.finished_recving or ()), *results.finished_recving} or None
        output.failed_recving |= results.failed_recving
        output.invalid_block_ids |= invalid_blocks
        self.next_poll_time = time.monotonic() + POLL_SECONDS
        return bool(results.finished_sending or results.finished_recving or results.failed_recving or invalid_blocks)

    def _collect_metadata(self) -> None:
        if (new := self._connector.build_connector_worker_meta()) is not None:
            old = self._output.kv_connector_worker_meta
            self._output.kv_connector_worker_meta = new if old is None else old.aggregate(new)

    def poll(self) -> None:
        """Adds what has finished since. Once the report is closed, that is left for the next step's."""
        with self._lock:
            if self.is_open and self._collect(set()):
                self._collect_metadata()

    def close(self) -> KVConnectorOutput:
        """The final report."""
        with self._lock:
            self.is_open = False
            return self._output
