"""A layer-by-layer KV connector that moves nothing, but takes a set time for it on a thread of its own."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


def transfer_config():
    return {"kv_connector": "SlowLink", "kv_connector_module_path": "slow_connector", "kv_role": "kv_both"}


class SlowLink(KVConnectorBase_V1):
    direction, seconds = None, 0.0  # "save" or "load", and what all layers of a step take together

    def register_kv_caches(self, kv_caches):
        self._layers, self._link, self._transfers = list(kv_caches), ThreadPoolExecutor(1), {}

    def _start(self, layer):
        self._transfers[layer] = self._link.submit(time.sleep, self.seconds / len(self._layers))

    def start_load_kv(self, forward_context, **_):
        for layer in self._layers if self.direction == "load" and forward_context.attn_metadata else ():
            self._start(layer)

    def wait_for_layer_load(self, layer_name):
        if self.direction == "load":
            self._transfers[layer_name].result()

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **_):
        if self.direction == "save":
            self._start(layer_name)

    def wait_for_save(self):
        wait(self._transfers.values())

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()
