"""One step, from the scheduler's decisions to tokens and the next drafts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import asdict
from torch import Tensor

from runner_core.model_caches import CacheGroup
from runner_core.model_path import TARGET, Model, ModelPath
from runner_core.pipeline import Pipeline
from runner_core.sampling.options import SamplerSettings
from runner_core.sampling.result import StepResult
from runner_core.sampling.sampler import Sampler
from runner_core.schedule import Grammar, Schedule
from runner_core.selection import Selection
from runner_core.speculation import Speculator
from runner_core.state import RequestState
from runner_core.steady import SteadyDecoding
from runner_graph.shapes import query_lens
from runner_strategies import Batch, ModelOutput


class Runner:
    """Runs steps. Each is two calls, `execute` and `sample`, so that the engine can compute grammar masks between."""

    def __init__(
        self,
        selection: Selection,
        model: Model,
        draft_passes: Sequence[Model] = (),
        *,
        sampling: SamplerSettings | None = None,
        overlapped: bool = False,
    ) -> None:
        engine = selection.engine
        self.selection = selection
        self.hooks = selection.hooks
        self.state = RequestState(engine, selection.backend, overlapped=overlapped)
        plan, ranks = selection.graph_plan(query_lens(engine.max_drafts + 1), model.min_tokens), selection.ranks
        sampled = engine.generates and ranks.pipeline.is_last and ranks.prefill_context.size == 1
        settings = sampling or SamplerSettings()
        self.sampler = Sampler(self.state, model.logits, engine.model.vocab_size, settings, self.hooks)
        self.target = ModelPath(TARGET, model, plan, self.state, selection, self.sampler.draw if sampled else None)
        self.speculator = Speculator(selection, self.state, self.sampler, model, draft_passes)
        self.pipeline = Pipeline(ranks.pipeline, self.state, model.hidden_input)
        self.paths = [self.target, *self.speculator.paths]
        self.caches = list(dict.fromkeys(path.caches for path in self.paths))
        self.steps = 0
        self.steady_steps = 0
        self.preemptions = 0
        self._computed: tuple[Batch, ModelOutput] | None = None
        self._deferred_dummy_runs = 0
        self._steady: SteadyDecoding | None = None
        # Drafts change the length of a query, and other stages and replicas expect a message in every step.
        self._may_be_steady = selection.proposer is None and ranks.pipeline.size == ranks.data.size == 1

    def repeat(self, schedule: Schedule) -> bool:
        """Takes the place of `execute` if the step continues steady decoding. Returns whether it does.

        It fires no hook, and needs neither torch's inference mode nor a process group.
        """
        if self._steady is None or not self._steady.is_continued_by(schedule):
            return False
        self.state.update(schedule.continuing)
        batch = self.state.batch(schedule, num_decodes=len(schedule.tokens))
        self.sampler.prepare(batch)
        self._computed = batch, self.target.repeat(self._steady.take_positions())
        self.steps += 1
        self.steady_steps += 1
        return True

    def execute(self, schedule: Schedule) -> None:
        if self.repeat(schedule):
            return
        self._steady = None
        if not self.pipeline.is_last:
            self.pipeline.catch_up([*schedule.tokens, *schedule.finished, *schedule.preempted])
        self._apply(schedule)
        if schedule.tokens:
            batch = self._classify(self.state.batch(schedule))
            self.sampler.prepare(batch)
            output = self.target.run(self.pipeline.receive_hidden(batch))
            self.steps += 1
            if self._may_be_steady and self.target.can_repeat and SteadyDecoding.can_follow(batch):
                self._steady = SteadyDecoding(batch)
            if self.pipeline.is_last:
                self._computed = batch, output
            else:
                self.pipeline.send_hidden(output.hidden)
                self.state.advance(batch, None)
                if self.selection.engine.generates:
                    self.pipeline.expect_tokens(batch)

    def sample(self, grammar: Grammar | None = None) -> StepResult:
        """Only on the last pipeline stage."""
        assert self._computed is not None, "sample must follow an execute that had tokens"
        (batch, output), self._computed = self._computed, None
        result = self.sampler.sample(batch, output, grammar)
        self.state.advance(batch, result.rejected)
        self.speculator.propose(batch, output.features, result)
        self.pipeline.send_tokens(batch)
        while self._deferred_dummy_runs:
            self._deferred_dummy_runs -= 1
            self.dummy_run()
        return result

    @property
    def has_drawn(self) -> bool:
        """Whether the pass has drawn its tokens, so that `sample` only has to hand them on, unless a grammar comes."""
        return self.sampler.is_armed and self._computed is not None and self._computed[1].tokens is not None

    def read_out(self) -> tuple[Batch, Sequence[Tensor | None]]:
        """Takes the place of `sample` in an engine that does not generate."""
        assert self._computed is not None, "read_out must follow an execute that had tokens"
        (batch, output), self._computed = self._computed, None
        self.state.advance(batch, None)
        return batch, self.hooks.read_out(batch, output.hidden)

    def dummy_run(self) -> None:
        """A step without requests. Data-parallel replicas share their experts, so an idle one must still run."""
        if self._computed is not None:  # the other replicas are still waiting for this step's draft passes
            self._deferred_dummy_runs += 1
            return
        self.target.dummy_run()
        self.speculator.dummy_run()

    def _apply(self, schedule: Schedule) -> None:
        for request_id in sorted(schedule.receiving):
            self.hooks.request_receiving(request_id)
        for request_id in sorted(schedule.preempted):
            self.preemptions += 1
            if (row := self._remove(request_id)) is not None:
                self.hooks.request_preempted(request_id, row)
        for request_id in sorted(schedule.finished):
            self.hooks.request_finished(request_id, self._remove(request_id))
        for request in schedule.added:
            if (row := self._remove(request.request_id)) is not None:  # streamed input arrives under the same id
                self.hooks.request_finished(request.request_id, row)
            row = self.state.add(request)
            self.sampler.add(row, request)
            if request.computed and self.selection.engine.decode_only:
                for caches in self.caches:
                    caches.receive(request.blocks)
            self.hooks.request_added(request.request_id, row, request.prompt_len, request.cache_salt)
        for index in self.state.update(schedule.continuing):
            request_id, position = schedule.continuing.request_ids[index], schedule.continuing.computed[index]
            self.sampler.rewind(self.state.rows[request_id], position)
            self.hooks.request_rewound(request_id, self.state.rows[request_id], position)

    def _remove(self, request_id: str) -> int | None:
        if (row := self.state.remove(request_id)) is not None:
            self.sampler.remove(row)
        return row

    def _classify(self, batch: Batch) -> Batch:
        decoding = self.hooks.decoding(batch)
        if (decodes := sum(decoding)) < len(decoding) and not all(decoding[:decodes]):
            batch = batch.take(np.argsort(np.logical_not(decoding), kind="stable"))
        object.__setattr__(batch, "num_decodes", decodes)  # the batch is this step's own, and a copy is slow
        return batch

    def bind(self, groups: Sequence[CacheGroup]) -> None:
        self.state.tables = [group.block_table(len(self.state.tokens)) for group in groups]
        for caches in self.caches:
            caches.bind(groups)

    def warm_up(self) -> None:
        for path in self.paths:
            path.capture()
        if self.selection.engine.generates:
            self.sampler.warm_up()

    def stats(self) -> dict[str, Any]:
        graphs = [graph for path in self.paths for graph in path.graphs.values()]
        plugin_stats = {name: plugin.stats() for name, plugin in self.selection.plugins.items()}
        groups = asdict(self.selection.ranks, recurse=False)
        return {
            "backend": self.selection.backend_name,
            "plugins": list(self.selection.plugins),
            "plugin_stats": {name: figures for name, figures in plugin_stats.items() if figures},
            "plugin_seconds": self.hooks.seconds(),
            "portable_operations": sorted(op.__name__ for op in self.selection.backend.portable_operations),
            "bytes_sent": {axis: group.transport.bytes_sent for axis, group in groups.items() if group.transport},
            "steps": self.steps,
            "steady_steps": self.steady_steps,
            "graphs": len(graphs),
            "graph_callbacks": max((graph.callbacks for graph in graphs), default=0),
            **asdict(self.target.counts),
            "preemptions": self.preemptions,
            "running_requests": len(self.state.rows),
            **self.speculator.stats(),
        }
