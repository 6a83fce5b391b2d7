"""KV connectors as a third party would write them."""

import hashlib
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


class Transfers(KVConnectorMetadata):
    def __init__(self, items):
        self.items = items  # (folder, blocks of each cache group) for each new request


class LayerByLayer(KVConnectorBase_V1, SupportsHMA):
    """A producer saves each prompt's blocks to files; a consumer loads a layer only when it is waited for."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.loads = self._kv_transfer_config.kv_role == "kv_consumer"
        self.prompts = {}
        self.groups = {name: i for i, group in enumerate(kv_cache_config.kv_cache_groups) for name in group.layer_names}

    def folder(self, prompt):
        root = self._kv_transfer_config.get_from_extra_config("shared_storage_path", "/nonexistent")
        prompt = prompt or []  # a prompt of embeddings has no tokens, and so is never found
        if self.loads and self._kv_cache_config.has_mamba_layers:  # its producer has left out the last token
            prompt = prompt[:-1]
        return Path(root) / hashlib.sha256(str(list(prompt)).encode()).hexdigest()

    def file(self, layer_name):
        """Producer and consumer must have the same layout, but a prompt may go to any replica."""
        return f"{layer_name}.{self._vllm_config.parallel_config.rank}"

    def transfers(self, layer_name):
        return [(folder, blocks[self.groups[layer_name]]) for folder, blocks in self._get_connector_metadata().items]

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        stored = self.loads and self.folder(request.prompt_token_ids).exists()
        return (request.num_prompt_tokens - 1 - num_computed_tokens if stored else 0), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        items = [(self.folder(new.prompt_token_ids), new.block_ids) for new in scheduler_output.scheduled_new_reqs]
        if not self.loads:
            items += self.later_chunks(scheduler_output)
        return Transfers([item for item in items if item[0].exists() or not self.loads])

    def later_chunks(self, scheduler_output):
        """A prompt that takes several steps is saved again after each."""
        self.prompts |= {
            new.req_id: (new.prompt_token_ids, new.block_ids) for new in scheduler_output.scheduled_new_reqs
        }
        running = scheduler_output.scheduled_cached_reqs
        for key, more, computed in zip(
            running.req_ids, running.new_block_ids, running.num_computed_tokens, strict=True
        ):
            prompt, blocks = self.prompts[key]
            if computed < len(prompt):
                blocks = [old + new for old, new in zip(blocks, more, strict=True)] if more else blocks
                self.prompts[key] = prompt, blocks
                yield self.folder(prompt), blocks

    def register_kv_caches(self, kv_caches):
        self.pages = kv_caches

    def start_load_kv(self, forward_context, **_):
        pass

    def wait_for_layer_load(self, layer_name):
        for folder, blocks in self.transfers(layer_name) if self.loads else ():
            stored = torch.load(folder / self.file(layer_name))[: len(blocks)]
            self.pages[layer_name][blocks[: len(stored)]] = stored

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **_):
        for folder, blocks in () if self.loads else self.transfers(layer_name):
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(kv_layer[blocks], folder / self.file(layer_name))

    def wait_for_save(self):
        pass


class Failing(LayerByLayer):
    """Promises the stored tokens, then loads none of them."""

    def wait_for_layer_load(self, layer_name):
        pass

    def get_block_ids_with_load_errors(self):
        return {block for _, blocks in self._get_connector_metadata().items for block in blocks[0]}
