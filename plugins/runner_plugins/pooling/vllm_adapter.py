"""Keeps what vLLM's pooler needs to know of each request, and calls it."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from vllm.pooling_params import PoolingParams
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from runner_plugins.pooling import Pooling
from runner_strategies import Batch, Refusal, WorkerAccess, WorkerExtension

TASKS = frozenset({"embed", "classify", "token_embed", "token_classify"})


def adapt_target(plugin: Pooling, target: Any, **_: Any) -> None:
    if not hasattr(target, "pooler"):
        raise Refusal("the pooling plugin needs a pooling model, or --runner pooling")
    plugin.takes_token_types = "token_type_ids" in signature(target.forward).parameters
    for layer in target.pooler.modules():
        # A head is small and has a type of its own, and the pooler may hold it where no replacement would reach.
        vars(layer)["stays_plain"] = all(each.is_floating_point() for each in layer.parameters())


def convert_layer(layer: nn.Module, **_: Any) -> nn.Module | None:
    return layer if vars(layer).get("stays_plain") else None


@frozen(eq=False)
class Request:
    params: PoolingParams
    states: PoolingStates  # the hidden states of its earlier chunks, if the pooler needs them
    tokens: Sequence[int]


class Pooler(WorkerExtension):
    def __init__(self, plugin: Pooling, model: Any) -> None:
        self._plugin, self._pooler = plugin, model.pooler
        self._requests: dict[str, Request] = {}
        self._late_interaction = LateInteractionRunner(enable_flash=False)  # the other way needs Triton
        if not self.get_supported_tasks():
            tasks = ", ".join(sorted(self._pooler.get_supported_tasks()))
            raise Refusal(f"the pooler of {plugin.engine.model.architecture} has only the tasks {tasks}")
        plugin.pool = self._pool

    def get_supported_tasks(self) -> tuple[str, ...]:
        return tuple(sorted(TASKS & self._pooler.get_supported_tasks()))

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        self._late_interaction.release_queries(query_keys)

    def before_step(self, scheduled: Any) -> None:
        self._late_interaction.on_requests_finished(scheduled.finished_req_ids)
        for request_id in scheduled.finished_req_ids:
            self._requests.pop(request_id, None)
            self._plugin.second_texts.pop(request_id, None)
        for new in scheduled.scheduled_new_reqs:
            params = new.pooling_params
            self._pooler.get_pooling_updates(params.task).apply(params)
            self._late_interaction.register_request(new.req_id, params)
            self._requests[new.req_id] = Request(params, PoolingStates(), new.prefill_token_ids)
            if second := (params.extra_kwargs or {}).get("compressed_token_type_ids"):
                self._plugin.second_texts[new.req_id] = second

    def _metadata(self, batch: Batch, device: torch.device) -> PoolingMetadata:
        requests, tokens = [self._requests[request_id] for request_id in batch.request_ids], None
        if any(request.params.requires_token_ids for request in requests):
            tokens = pad_sequence([torch.tensor(list(request.tokens)) for request in requests], batch_first=True)
        metadata = PoolingMetadata(
            prompt_lens=torch.from_numpy(batch.prefill_lens),
            prompt_token_ids=None,
            prompt_token_ids_cpu=tokens,
            pooling_params=[request.params for request in requests],
            pooling_states=[request.states for request in requests],
        )
        metadata.build_pooling_cursor(
            batch.query_lens, torch.from_numpy(batch.positions_bound + batch.query_lens), device
        )
        return metadata

    def _pool(self, batch: Batch, hidden: Tensor) -> list[Tensor | None]:
        metadata, finished = self._metadata(batch, hidden.device), batch.samples.tolist()
        # A pooler may keep a chunk's states, and the next pass overwrites a graph's memory.
        pooled = self._pooler(hidden if all(finished) else hidden.clone(), metadata)
        results = self._late_interaction.postprocess_pooler_output(
            pooled, metadata.pooling_params, batch.request_ids, finished
        )
        return [result if is_finished else None for result, is_finished in zip(results, finished, strict=True)]


def extend_worker(plugin: Pooling, worker: WorkerAccess, **_: Any) -> WorkerExtension:
    return Pooler(plugin, worker.get_model())
