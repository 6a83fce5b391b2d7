"""The class that vLLM is given as `worker_cls`."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from attrs import asdict
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.profiler import validate_profile_prefix
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.distributed.utils import get_worker_rank_suffix
from vllm.logger import init_logger
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.profiler.wrapper import WorkerProfiler, create_worker_profiler
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu.shutdown import free_before_shutdown
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from runner_core.bridge.adapters import call_adapters
from runner_core.bridge.config.connectors import works_layer_by_layer
from runner_core.bridge.config.settings import warn_of_settings
from runner_core.bridge.config.speculation import config_for_groups
from runner_core.bridge.config.traits import sampler_settings
from runner_core.bridge.extensions import Access, extend_worker
from runner_core.bridge.model.classes import refusing_a_failed_first_pass
from runner_core.bridge.model.loading import load_models
from runner_core.bridge.platforms import cuda as cuda_platform
from runner_core.bridge.ranks.agreement import select_together
from runner_core.bridge.ranks.groups import (
    connect_ranks,
    join_groups,
    lacks_groups,
    registering_graph_buffers,
    rejoin_groups,
)
from runner_core.bridge.ranks.machine import share_machine
from runner_core.bridge.refused_calls import on_all_ranks, refusing_calls
from runner_core.bridge.scheduler.choice import has_our_scheduler
from runner_core.bridge.step import cache
from runner_core.bridge.step.connector import Connector, NoConnector
from runner_core.bridge.step.layer_transfers import LayerTransfers
from runner_core.bridge.step.outputs import PendingOutput, read_out_output, transfers_only
from runner_core.bridge.step.requests import schedule_of
from runner_core.memory import measure_needs
from runner_core.model_caches import CacheGroup
from runner_core.runner import Runner
from runner_core.schedule import Grammar, Schedule
from runner_strategies import Refusal, WorkerExtension

logger = init_logger("vllm.runner_core")
Result = TypeVar("Result")


@refusing_calls
class Worker(WorkerBase):
    """The class to give vLLM as `worker_cls`. vLLM constructs it and calls its methods."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        cuda_platform.adopt(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
        self._has_our_scheduler = has_our_scheduler(vllm_config)
        self._has_experts = config_for_groups(vllm_config).model_config.is_moe
        self._has_connector = bool(self.kv_transfer_config and self.kv_transfer_config.is_kv_transfer_instance)
        self._connector = NoConnector()
        self.extensions: list[WorkerExtension] = []
        self._memory: dict[str, int] = {}
        self._warm_up_seconds = 0.0
        self._profiler: WorkerProfiler | None = None
        self._failure: Exception | None = None
        self._is_steady = False  # whether the present step has needed nothing but the runner's steady decoding

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """vLLM hides errors raised while a worker process starts. So a refusal is kept, and the first RPC raises it."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Refusal) and self.parallel_config.distributed_executor_backend != "uni":
                self._failure = error
                return
            self.shutdown()  # vLLM does not, and the next engine in this process would inherit the groups
            destroy_distributed_environment()
            raise

    def _keep_groups(self) -> None:
        """Rejoins the process groups if an earlier engine destroyed them, as in `llm = LLM(m); llm = LLM(m)`."""
        if lacks_groups(self._has_experts):
            rejoin_groups(self.vllm_config)

    def _step(self, part: Callable[..., Result], *arguments: Any) -> Result:
        """vLLM reads errors from the output rank only. Any other rank that fails exits, or its peers would hang."""
        if self._failure:  # the engine has sent more calls by now, and reports the last one's error
            raise self._failure
        try:
            return part(*arguments)
        except Exception as error:
            self._failure = error
            ranks = self.selection.ranks
            if ranks.pipeline.is_last and ranks.tensor.rank == ranks.prefill_context.rank == 0:
                raise
            logger.exception("Rank %d failed, and stops the engine.", self.rank)
            raise SystemExit(1) from error

    def _with_torch(self, part: Callable[..., Result], *arguments: Any) -> Result:
        """Steady decoding does without this, which would be a good part of its cost."""
        self._keep_groups()
        with torch._C._InferenceMode(True):  # torch's Python wrapper is 5% of a step's own cost
            return part(*arguments)

    def init_device(self) -> None:
        with self._starting():
            ranks = join_groups(self.vllm_config, self.rank, self.local_rank, self.distributed_init_method)
            self.selection = selection = select_together(self.vllm_config)
            selection.join(connect_ranks(ranks, selection.backend, self.parallel_config))
            for decision in selection.decisions:
                logger.info("%s: %s (%s)", decision.role, decision.name, decision.reason)
            if self.rank == 0:
                warn_of_settings(self.vllm_config)
            self.device = selection.backend.device
            share_machine(self.vllm_config, selection)
            set_random_seed(self.model_config.seed)

    @torch.inference_mode()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if self._failure:
            return
        with self._starting(), set_current_vllm_config(self.vllm_config):
            self._keep_groups()
            _ROPE_DICT.clear()  # or two engines in this process would share layers
            self._models = load_models(self.vllm_config, self.selection)
            self.runner = Runner(
                self.selection,
                self._models.target,
                self._models.draft_passes,
                sampling=sampler_settings(self.vllm_config),
                overlapped=bool(self.scheduler_config.async_scheduling),
            )
            self._watch_layers()
            self._access = Access(self.vllm_config, self.selection, self._models)
            self.extensions = extend_worker(self.vllm_config, self.selection, self._access)

    def _watch_layers(self) -> None:
        self._layer_transfers = transfers = LayerTransfers()
        if self._has_connector and works_layer_by_layer(self.kv_transfer_config):
            backend, draft = self.selection.backend, self._models.draft
            transfers.watch(self._models.target.layers, draft.layers if draft else (), backend)
            if not backend.reads_on_host:  # the device's graphs cannot call Python
                self.runner.target.before_whole_graph = transfers.await_loads

    def get_model(self) -> nn.Module:
        return self._access.get_model()

    def get_draft_model(self) -> nn.Module | None:
        return self._models.draft.module if self._models.draft else None

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, torch.Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        def reload() -> None:
            if not is_checkpoint_format:
                raise Refusal("weights must come in the checkpoint's format, as ours are packed in another")
            # An iterator may fill the same buffer again for its next tensor.
            copies = weights_iterator and ((name, each.to("cpu", copy=True)) for name, each in weights_iterator)
            self._access.reloader.replace(copies, weights_path)

        self._keep_groups()
        on_all_ranks(self, reload)

    def has_incomplete_weight_update(self) -> bool:
        """An update is never incomplete, but sleep may have discarded the weights."""
        return any(each.lacks_weights() for each in self.extensions)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [layout.name for layout in cache.LAYOUTS]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        if self._failure:  # this is the first thing that an engine asks
            raise self._failure
        return cache.layer_configs(self.vllm_config, self._models)

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        started, backend, layers = time.perf_counter(), self.selection.backend, self.get_kv_cache_layer_configs()
        self._keep_groups()
        self._bind(cache.one_block(layers, backend, self.vllm_config))
        with refusing_a_failed_first_pass(self.model_config):
            for path in self.runner.paths:
                path.padding_pass()  # libraries and process groups start on first use, and cannot in a capture
        self._needs = needs = measure_needs(self.runner, self._models.weight_bytes, self._models.copy_bytes)
        size = cache.size(layers, needs, backend.memory(), self.vllm_config)
        self._memory = {**asdict(needs), "kv_cache": size}
        logger.info("Memory in MiB: %s", ", ".join(f"{key} {value >> 20}" for key, value in self._memory.items()))
        self._warm_up_seconds += time.perf_counter() - started
        return size

    def _bind(self, groups: list[CacheGroup]) -> None:
        self._groups = groups
        self.runner.bind([cache.subdivided(group, self.selection.backend) for group in groups])

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    @torch.inference_mode()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if self._has_connector:
            self._connector = Connector(self.vllm_config, kv_cache_config, self._layer_transfers)
        with self._connector.allocating():
            groups = cache.allocate(kv_cache_config, self.selection.backend, self.vllm_config)
        self._bind(groups)
        pages = {name: pages for group in groups for name, pages in group.pages.items()}
        self._connector.register(pages)
        self._access.pages = list(pages.values())
        self._blocks = kv_cache_config.num_blocks
        self._memory["kv_cache"] = size = max(tensor.size for tensor in kv_cache_config.kv_cache_tensors)
        self._memory["loading"] = self._needs.loading_excess(self._models.largest_packed, size)
        for extension in self.extensions:
            extension.cache_ready(kv_cache_config)

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        started = time.perf_counter()
        self._keep_groups()
        call_adapters(self.selection, "warm_up", config=self.vllm_config, weights=list(self._models.origins))
        with registering_graph_buffers():
            self.runner.warm_up()
        self._warm_up_seconds += time.perf_counter() - started
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        return self._step(self._repeat_or_execute, scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput | AsyncModelRunnerOutput:
        is_drawn = self._is_steady and grammar_output is None and self.runner.has_drawn
        return self._step(self._sample if is_drawn else partial(self._with_torch, self._sample), grammar_output)

    def execute_dummy_batch(self) -> None:
        self._step(self._with_torch, self.runner.dummy_run)

    def _repeat_or_execute(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        schedule = schedule_of(scheduler_output)
        has_watchers = self._has_connector or self.extensions or self._profiler
        changes_cache = scheduler_output.new_block_ids_to_zero or scheduler_output.kv_cache_block_copies
        self._is_steady = not (has_watchers or changes_cache) and self.runner.repeat(schedule)
        return None if self._is_steady else self._with_torch(self._execute, scheduler_output, schedule)

    def _execute(self, scheduler_output: SchedulerOutput, schedule: Schedule) -> ModelRunnerOutput | None:
        if self._profiler:
            self._profiler.step()
        self._connector.release_blocks(scheduler_output)
        if stale := scheduler_output.new_block_ids_to_zero:
            cache.zero_blocks(self._groups, stale, self.selection.backend)
        if copies := scheduler_output.kv_cache_block_copies:
            copy_kv_cache_blocks_inplace(self._access.pages, self._blocks, copies)
        self._connector.before_step(scheduler_output)
        for extension in self.extensions:
            extension.before_step(scheduler_output)
        self.runner.execute(schedule)
        self._connector.after_pass()
        if not scheduler_output.num_scheduled_tokens:
            return transfers_only(self._connector.after_step())
        return None if self.selection.engine.generates else self._read_out()

    def _take_refused(self) -> dict[str, str]:
        """The requests that plugins have failed since the last output."""
        refused = dict(self.selection.failed_requests)
        self.selection.failed_requests.clear()
        return refused

    def _without_result(self) -> ModelRunnerOutput:
        """The output of a pipeline stage that is not the last."""
        self.selection.failed_requests.clear()
        return transfers_only(self._connector.after_step())

    def _read_out(self) -> ModelRunnerOutput:
        if not self.runner.pipeline.is_last:
            return self._without_result()
        batch, results = self.runner.read_out()
        transfers, refused = self._connector.after_step(), self._take_refused()
        return read_out_output(batch, results, transfers, refused, failures_are_read=self._has_our_scheduler)

    def _sample(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput | AsyncModelRunnerOutput:
        if not self.runner.pipeline.is_last:
            return self._without_result()
        grammar = None
        if grammar_output is not None:
            grammar = Grammar(grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask)
        result = self.runner.sample(grammar)
        if (transfers := self._connector.after_step()) and self._models.draft:
            # The drafter writes its cache after the tokens are downloaded, and transfers do not wait for the device.
            transfers.wait_for_cache = self._queued_work()
        additions = [add for extension in self.extensions if (add := extension.after_sampling(result.batch))]
        refused = self._take_refused()
        output = PendingOutput(result, transfers, refused, additions, failures_are_read=self._has_our_scheduler)
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def _queued_work(self) -> Callable[[], object]:
        """A function that waits for what the device has been given so far, but not for later work."""
        backend = self.selection.backend
        return backend.download(backend.empty(1, dtype=torch.int32))

    def next_kv_transfer_poll_time(self) -> float | None:
        return self._connector.next_poll_time()

    @torch.inference_mode()
    def poll_kv_transfers(self) -> None:
        self._connector.poll()

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds:
        drafts = self.runner.state.pending_drafts()
        return DraftTokenIds(list(drafts), list(drafts.values()))

    @torch.inference_mode()
    def probe_forward(self) -> str | None:
        try:
            self._keep_groups()
            self.runner.target.padding_pass()
            self._queued_work()()
        except Exception as error:  # the executor expects every worker's answer as a value
            return repr(error)
        return None

    def profile(
        self, is_start: bool = True, profile_prefix: str | None = None, *, profiler_kwargs: Any = None, **bounds: Any
    ) -> None:
        if (settings := self.vllm_config.profiler_config).profiler is None:
            raise Refusal("profiling needs --profiler-config.profiler=torch and --profiler-config.torch_profiler_dir")
        validate_profile_prefix(profile_prefix)
        name = "_".join(filter(None, [profile_prefix, get_worker_rank_suffix(self.rank)]))
        self._profiler = self._profiler or create_worker_profiler(
            settings, worker_name=name, local_rank=self.local_rank
        )
        if is_start:
            self._profiler.set_output_name(name)
            self._profiler.set_profiler_kwargs(profiler_kwargs)
            self._profiler.start(**bounds)
        else:
            self._profiler.stop()

    def shutdown(self) -> None:
        if self._profiler:
            self._profiler.shutdown()
        while self.extensions:
            self.extensions.pop().shutdown()
        self._connector.shutdown()
        self._connector, self._failure = NoConnector(), RuntimeError("this engine has been shut down")
        self._is_steady = False
        free_before_shutdown(self.vllm_config)
        # These hold the weights, the graphs and the cache.
        for holder in ("runner", "selection", "_models", "_access", "_groups", "_layer_transfers"):
            vars(self).pop(holder, None)
        destroy_model_parallel()

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        metadata, ranks = self._connector.handshake(), self.selection.ranks
        # Connectors know only tensor ranks, so each rank with its own share of the cache is numbered as one of those.
        share = ranks.prefill_context.rank * ranks.tensor.size if ranks.decode_context.size > 1 else 0
        return None if metadata is None else {(ranks.pipeline.rank, share + ranks.tensor.rank): metadata}

    def runner_stats(self) -> dict[str, Any]:
        """This rank's counters and memory plan, for `collective_rpc("runner_stats")`."""
        return {**self.runner.stats(), "memory": self._memory, "warm_up_seconds": self._warm_up_seconds}
