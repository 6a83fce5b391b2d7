"""How a batch goes through a model. The target and a draft model each have their own path."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_core.gather import Gathered
from runner_core.schedule import Schedule
from runner_core.selection import Selection
from runner_core.state import RequestState
from runner_graph import Graph, GraphPlan, Shape
from runner_strategies import Batch, CacheLayer, GraphPool, MetadataSlot, ModelInputs, ModelOutput, Refusal


class Model(Protocol):
    attention: str  # the plugin that owns `layers`
    layers: Sequence[CacheLayer]
    hidden_input: Tensor | None  # a draft head's second input, for no tokens: [0, width]
    weight_bytes: int  # read in one step
    max_len: int

    def forward(self, inputs: ModelInputs) -> ModelOutput: ...

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32."""


@frozen
class CacheGroup:
    block_size: int
    pages: dict[str, Tensor]  # by layer name


class ModelPath:
    def __init__(self, model: Model, plan: GraphPlan, state: RequestState, selection: Selection) -> None:
        self.model = model
        self.max_len = model.max_len
        self.plan = plan
        self.graphs: dict[Shape, Graph] = {}
        self.replays = 0
        self.eager_steps: Counter[str] = Counter()
        self._state = state
        self._hooks = selection.hooks
        self._backend = selection.backend
        self._host_params = selection.graph_update.host_params
        self._piecewise = plan.mode == "piecewise"
        self._slots: dict[int, MetadataSlot] = {}  # by cache group

    def run(self, batch: Batch) -> ModelOutput:
        shares = self._hooks.split(batch)
        if shares:
            batch = shares[-1].batch
        shape = self.plan.choose(batch)
        if isinstance(shape, Shape):
            output = self._replay(batch, shape)
            self.replays += 1
        else:
            output = self._forward(self._inputs(batch, Shape(batch.num_tokens, len(batch.rows)), captured=False))
            self.eager_steps[shape] += 1
        for share in reversed(shares):
            output = ModelOutput(share.restore(output.hidden), share.restore(output.features))
        return output

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def _replay(self, batch: Batch, shape: Shape) -> ModelOutput:
        graph = self.graphs[shape]
        self._hooks.update_graph(graph, self._graph_inputs(batch, shape))
        output, tokens = graph.replay(), batch.num_tokens
        return output if tokens == shape.tokens else ModelOutput(output.hidden[:tokens], output.features[:tokens])

    def _inputs(self, batch: Batch, shape: Shape, captured: bool) -> ModelInputs:
        gathered = Gathered(self._state, batch, shape, self.model.max_len)
        metadata = tuple(
            self._hooks.build_metadata(
                self.model.attention, batch, gathered.sequences(self._state.tables[group]), captured
            )
            for group in self._slots
        )
        return ModelInputs(gathered.token_ids, gathered.positions, gathered.hidden, metadata)

    def _graph_inputs(self, batch: Batch, shape: Shape) -> ModelInputs:
        inputs = self._inputs(batch, shape, captured=not self._piecewise)
        if not self._piecewise:
            return inputs
        self._publish(inputs)  # attention runs between the pieces, on the step's own metadata
        return evolve(inputs, metadata=())

    def _publish(self, inputs: ModelInputs) -> None:
        for slot, metadata in zip(self._slots.values(), inputs.metadata, strict=False):
            slot.value = metadata

    def _forward(self, inputs: ModelInputs) -> ModelOutput:
        self._publish(inputs)
        return self.model.forward(inputs)

    def bind(self, groups: Sequence[CacheGroup]) -> None:
        self._slots = {}
        for layer in self.model.layers:
            index = next(index for index, group in enumerate(groups) if layer.name in group.pages)
            layer.slot = self._slots.setdefault(index, MetadataSlot())
            layer.bind(groups[index].pages[layer.name])

    def _no_requests(self) -> Batch:
        return evolve(self._state.batch(Schedule(tokens={})), hidden=self.model.hidden_input)

    def _capture(self, shape: Shape, pool: GraphPool) -> Graph:
        example = self._graph_inputs(self._no_requests(), shape)
        return Graph(self._forward, example, pool, piecewise=self._piecewise, host_params=self._host_params)

    def capture(self) -> int:
        """Returns the bytes that the graphs share. The largest goes first, and the others fit in its place."""
        pool = self._backend.graph_pool()
        self.graphs = {shape: self._capture(shape, pool) for shape in reversed(self.plan.shapes)}
        return pool.size

    def idle(self) -> None:
        """A pass over nothing but padding."""
        self._forward(self._inputs(self._no_requests(), Shape(1, 1), captured=True))

    def measure(self, max_tokens: int) -> tuple[int, int]:
        """Bytes for the graphs, and for the largest eager step. Both passes are recorded, not run."""
        graphs, eager = self._backend.graph_pool(), self._backend.graph_pool()
        if self.plan.shapes:
            self._capture(self.plan.shapes[-1], graphs)
        with suppress(Refusal):  # a model that cannot be recorded can still run without graphs
            inputs = self._inputs(self._longest_prompt(max_tokens), Shape(max_tokens, 1), captured=False)
            Graph(self._forward, inputs, eager)
        return graphs.size, eager.size

    def _longest_prompt(self, max_tokens: int) -> Batch:
        tokens, zero = np.array([min(max_tokens, self.model.max_len)]), np.array([0])
        return Batch(
            request_ids=[""],
            rows=np.array([self._state.padding_row]),
            query_lens=tokens,
            draft_lens=zero,
            prefill_lens=tokens,
            anchors=torch.zeros_like(self._state.computed),
            offsets=zero,
            positions_bound=zero,
            exact=True,
            hidden=self.model.hidden_input,
        )
