"""Feeds vLLM's connector for auxiliary outputs, which keeps the routed experts of cached prefixes too."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from runner_plugins.training.routed_experts import RoutedExperts
from runner_strategies import Batch, Ints, WorkerAccess, WorkerExtension, starts_of


class Source(nn.Module):
    """One layer of experts, as vLLM's `RoutedExpertsCaptureSource` and `RoutedExpertsRowRestorer`."""

    capture_fn: Any = None  # vLLM sets it

    def __init__(self, layer: MoERunner) -> None:
        super().__init__()
        self.layer_name, self.layer_id = layer.layer_name, layer.layer_id

    def restore_routed_experts_rows(self, topk_ids: Tensor, ctx: object) -> Tensor:
        """They are this replica's own tokens already."""
        return topk_ids


def adapt_target(target: nn.Module, **_: Any) -> None:
    """vLLM's layers are gone once they are converted."""
    vars(target)["expert_sources"] = [Source(layer) for layer in target.modules() if isinstance(layer, MoERunner)]


class Output(WorkerExtension):
    def __init__(self, plugin: RoutedExperts, sources: list[Source], config: Any) -> None:
        self._backend = plugin.backend
        self._connector = get_aux_output_connector(nn.ModuleList(sources), config)
        plugin.recorders = {source.layer_name: source.capture_fn for source in sources}

    def cache_ready(self, plan: Any) -> None:
        self._connector.initialize_output_storage(plan)

    def before_step(self, scheduled: Any) -> None:
        self._connector.begin_step(scheduled.aux_output_connector_metadata)

    def flush_aux_output(self, metadata: Any) -> None:
        self._connector.begin_step(metadata)

    def after_sampling(self, batch: Batch) -> Callable[[Any, Ints], None] | None:
        layout: Any = SimpleNamespace(
            req_ids=batch.request_ids, query_start_loc_np=starts_of(batch.query_lens), num_computed_tokens_np=None
        )
        if (pending := self._connector.prepare_output(layout)) is None:
            return None
        experts = self._backend.download(pending.routed_experts_gpu)
        firsts = self._backend.download(batch.anchors[self._backend.upload(batch.rows)])

        def add_to(output: Any, rejected: Ints) -> None:
            pending.routed_experts_gpu, pending.token_starts = experts(), firsts().numpy()
            pending.enqueue_cpu_copy((batch.draft_lens + 1 - rejected) * batch.samples, rejected)
            output.aux_output_connector_output = pending.process_output()
            if hasattr(pending, "take_dropped_objects"):  # vLLM 0.35 has no object store
                output.aux_dropped_objects = pending.take_dropped_objects()

        return add_to

    def shutdown(self) -> None:
        self._connector.close()


def extend_worker(plugin: RoutedExperts, worker: WorkerAccess, config: Any, **_: Any) -> WorkerExtension:
    return Output(plugin, vars(worker.get_model())["expert_sources"], config)
