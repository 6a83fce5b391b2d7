"""How a batch goes through a model. The target has a path, and so has each kind of pass of a draft model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from attrs import define, evolve, field
from torch import Tensor

from runner_core.gather import GatheredInputs
from runner_core.input_buffers import InputBuffers
from runner_core.lockstep import PassSize, agree
from runner_core.model_caches import ModelCaches
from runner_core.notices import warn
from runner_core.peak_bytes import peak_bytes
from runner_core.schedule import Schedule
from runner_core.selection import Selection
from runner_core.state import RequestState
from runner_core.state_slots import starts_a_prompt
from runner_graph import Graph, GraphPlan, Shape
from runner_graph.buffers import map_tensors
from runner_graph.verification import require_equal
from runner_strategies import Batch, CacheLayer, GraphPool, ModelInputs, ModelOutput, Refusal

TARGET = "target"  # the name of its path
MOST_LOGITS_IN_A_GRAPH = 256  # rows; a graph keeps their memory, whereas an eager call may allocate it in each step

Draw = Callable[[Tensor], Tensor | None]  # logits -> tokens


class Model(Protocol):
    """What the core needs of a model: vLLM's through the bridge, or the conformance kit's toy."""

    layers_by_plugin: dict[str, Sequence[CacheLayer]]
    hidden_input: Tensor | None  # [0, width] if it also takes hidden states, as a draft head or a later stage does
    weight_bytes: int  # read in one step
    max_len: int

    @property
    def query_len(self) -> int | None:
        """The length of every query, if it only decodes."""

    @property
    def min_tokens(self) -> int:
        """A pass with fewer is padded."""

    def forward(self, inputs: ModelInputs) -> ModelOutput: ...

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32."""


@define
class Counts:
    graph_replays: int = 0
    eager_steps: dict[str, int] = field(factory=dict)  # by reason
    verified_steps: int = 0
    pass_tokens: int = 0
    padding_tokens: int = 0


def _longest_query(batch: Batch) -> int | None:
    """None if a query is empty, which can happen in a rank's share of a batch."""
    return int(batch.query_lens.max(initial=1)) if batch.query_lens.all() else None


class ModelPath:
    """Splits a batch between ranks, gathers its inputs, and runs one model eagerly or from a graph."""

    def __init__(
        self,
        name: str,
        model: Model,
        plan: GraphPlan,
        state: RequestState,
        selection: Selection,
        draw: Draw | None = None,
        same_model: "ModelPath | None" = None,
    ) -> None:
        """If `draw` is given, small decode graphs also compute logits, and call it to sample from them.

        `same_model` is the path of another pass over the same layers. The two share their caches and their counts.
        """
        self.name = name
        self.model = model
        self.max_len = model.max_len
        self.plan = plan
        self.graphs: dict[Shape, Graph] = {}
        self._buffers: dict[Shape, InputBuffers] = {}  # of the graphs whose inputs are gathered in place
        self._repeatable: set[Shape] = set()  # the graphs that steady decoding can replay
        self._to_repeat: tuple[Shape, Graph, InputBuffers] | None = None  # if the last pass ran one of those
        self.pool: GraphPool | None = None
        self.counts: Counts = same_model.counts if same_model else Counts()
        self.caches: ModelCaches = (
            same_model.caches if same_model else ModelCaches(model.layers_by_plugin, state, selection)
        )
        self.before_whole_graph: Callable[[], None] | None = None  # for work that layers would do in Python
        self._verify_every = selection.profile.graph.verify
        self._state = state
        self._hooks = selection.hooks
        self._backend = selection.backend
        self._ranks = selection.ranks
        self._host_params = selection.graph_update.host_params
        self._whole_shapes = [shape for shape in plan.shapes if not plan.is_piecewise(shape)]
        small_decodes = [shape for shape in plan.shapes if not shape.mixed and shape.tokens <= MOST_LOGITS_IN_A_GRAPH]
        self._with_logits = small_decodes if draw else []
        self._draw = draw
        self._passes_of_model: list[ModelPath] = same_model._passes_of_model if same_model else []
        self._index = len(self._passes_of_model)
        self._passes_of_model.append(self)

    def run(self, batch: Batch) -> ModelOutput:
        shares = self._hooks.split(batch)
        if shares:
            batch = shares[-1].batch
        wanted = self._size_of(batch)
        # Another replica may need another of the model's passes first.
        while (size := agree(wanted, self._ranks, self._backend)).index != self._index:
            batch = evolve(batch, hidden=None if batch.hidden is None else batch.hidden.clone())
            self._empty_pass(size)
        output = self._pass(batch, size)
        for share in reversed(shares):
            self._to_repeat = None
            hidden = share.restore(output.hidden)
            output = ModelOutput(hidden, hidden if output.features is output.hidden else share.restore(output.features))
        return output

    def dummy_run(self) -> bool:
        """Runs an empty pass if another data-parallel replica needs this rank's experts. Returns whether one did."""
        if self._ranks.data.size == 1 or not (size := agree(PassSize(), self._ranks, self._backend)).tokens:
            return False
        self._empty_pass(size)
        return True

    def _empty_pass(self, size: PassSize) -> None:
        path = self._passes_of_model[size.index]
        path._pass(path._no_requests(), size)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    @property
    def _bounds_queries(self) -> bool:
        return self._backend.bounds_queries or self.caches.states is not None

    def _size_of(self, batch: Batch) -> PassSize:
        """A batch counts as prefill if a query is too long for a decode graph, or a recurrent layer has no state."""
        size = PassSize.of(batch, self._index)
        if self._bounds_queries and not size.prefill:
            longest = _longest_query(batch)
            if longest is None or longest > self.plan.decode_width or (self.caches.states and starts_a_prompt(batch)):
                return evolve(size, prefill=1)
        return size

    def _query_bound(self, batch: Batch, shape: Shape, captured: bool) -> int | None:
        """`Sequences.max_query_len`. In a graph it must hold for every batch that the graph will replay."""
        if not self._bounds_queries:
            return None
        if not captured:
            return _longest_query(batch)
        return None if shape.mixed else min(self.plan.decode_width, shape.tokens)

    def _pass(self, batch: Batch, size: PassSize) -> ModelOutput:
        shape, counts, tokens = self.plan.choose(size.shape), self.counts, batch.num_tokens
        self._to_repeat = None
        self.caches.begin_pass()
        for begin in self._hooks.pass_beginners:
            begin(batch=batch, is_draft=self.name != TARGET)
        if isinstance(shape, str):
            reason, shape = shape, self.plan.eager(size.shape)
        else:  # a pass that avoids its graph keeps the shape, which other ranks may share
            reason = self._reason_to_avoid(batch, shape) if self._hooks.graph_avoiders else ""
        if not reason:
            buffers = self._buffers.get(shape) if batch.exact else None
            output = self._replay(shape, self._graph_inputs(batch, shape, size.longest, buffers), tokens)
            if buffers and shape in self._repeatable:
                self._to_repeat = shape, self.graphs[shape], buffers
        else:
            counts.eager_steps[reason] = counts.eager_steps.get(reason, 0) + 1
            output = self._forward(self._inputs(batch, shape, size.longest, captured=False)).first(tokens)
        counts.pass_tokens += shape.tokens
        counts.padding_tokens += shape.tokens - tokens
        return output

    @property
    def can_repeat(self) -> bool:
        return self._to_repeat is not None

    def repeat(self, positions: list[int]) -> ModelOutput:
        """Runs the last pass again, without hooks, with each request's one token at a new position."""
        assert self._to_repeat is not None
        (shape, graph, buffers), counts = self._to_repeat, self.counts
        buffers.advance(positions)
        counts.graph_replays += 1
        counts.pass_tokens += shape.tokens
        counts.padding_tokens += shape.tokens - len(positions)
        return graph.replay(len(positions))

    def _reason_to_avoid(self, batch: Batch, shape: Shape) -> str:
        if self.plan.is_piecewise(shape):
            return ""
        reasons = (avoid(batch=batch, is_draft=self.name != TARGET) for avoid in self._hooks.graph_avoiders)
        return next(filter(None, reasons), "")

    def _replay(self, shape: Shape, inputs: ModelInputs, tokens: int) -> ModelOutput:
        graph = self.graphs[shape]
        self.counts.graph_replays += 1
        if verifying := self._verify_every and self.counts.graph_replays % self._verify_every == 0:
            inputs = map_tensors(inputs, torch.clone)  # a drafter's may lie in the memory that the replay writes
            self.caches.checks_ranges = True
        restore_states = self.caches.states.snapshot() if verifying and self.caches.states else None
        if self.before_whole_graph and not graph.piecewise:
            self.before_whole_graph()
        self._hooks.update_graph(graph, inputs)
        output = graph.replay(tokens)
        if verifying:
            if restore_states:
                restore_states()
            require_equal(
                output, self._forward(inputs).first(tokens), graph, inputs, f"the {self.name}'s graph {shape}"
            )
            self.counts.verified_steps += 1
        return output

    def _gather(self, batch: Batch, shape: Shape, longest: int, captured: bool) -> GatheredInputs:
        return GatheredInputs(self._state, batch, shape, longest, self._query_bound(batch, shape, captured))

    def _inputs(self, batch: Batch, shape: Shape, longest: int, captured: bool) -> ModelInputs:
        return self._complete(batch, self._gather(batch, shape, longest, captured), longest, captured)

    def _complete(
        self, batch: Batch, gathered: GatheredInputs | InputBuffers, longest: int, captured: bool, capacity: int = 0
    ) -> ModelInputs:
        """Adds what the plugins make of the gathered tensors."""
        ids, positions, hidden, caches = gathered.token_ids, gathered.positions, batch.hidden, self.caches
        sequences, metadata = {}, []
        for group, access in caches.accesses.items():
            sequences[group] = gathered.sequences(group, capacity)
            for place in access.placements:
                sequences[group] = place(sequences[group], positions)
        if caches.states:
            sequences |= caches.states.with_slots(batch, sequences, captured, longest)
        for plugin, group in caches.slots:
            metadata.append(self._hooks.build_metadata(plugin, batch, sequences[group], captured))
        if longest > self.max_len:  # only a drafter gets here, and no draft from these positions is used
            positions = positions.clamp(max=self.max_len - 1)
        if hidden is not None and len(hidden) < len(ids):
            hidden = torch.nn.functional.pad(hidden, (0, 0, 0, len(ids) - len(hidden)))
        keywords = self._keywords(batch, ids, positions) if self._hooks.input_makers else ()
        return ModelInputs(ids, positions, hidden, tuple(metadata), keywords)

    def _keywords(self, batch: Batch, ids: Tensor, positions: Tensor) -> tuple[tuple[str, Tensor], ...]:
        if self._state.padding_row in batch.rows:  # a measurement, whose request no plugin has seen
            batch = self._no_requests()
        return self._hooks.model_inputs(batch=batch, is_draft=self.name != TARGET, token_ids=ids, positions=positions)

    def _graph_inputs(
        self, batch: Batch, shape: Shape, longest: int, buffers: InputBuffers | None, capacity: int = 0
    ) -> ModelInputs:
        whole = buffers is not None or not self.plan.is_piecewise(shape)
        gathered = buffers.gather(batch, longest) if buffers else self._gather(batch, shape, longest, whole)
        inputs = self._complete(batch, gathered, longest, whole, capacity)
        if whole:
            return inputs
        self.caches.publish(inputs.metadata)  # attention runs between the pieces, on the step's own metadata
        return evolve(inputs, metadata=())

    def _forward(self, inputs: ModelInputs) -> ModelOutput:
        self.caches.publish(inputs.metadata)
        return self.model.forward(inputs)

    def _forward_to_logits(self, inputs: ModelInputs) -> ModelOutput:
        output = self._forward(inputs)
        logits = self.logits(output.hidden)
        return evolve(output, logits=logits, tokens=self._draw(logits) if self._draw else None)

    def _no_requests(self) -> Batch:
        return evolve(self._state.batch(Schedule(tokens={})), hidden=self.model.hidden_input)

    def _capture(self, shape: Shape, pool: GraphPool, buffers: InputBuffers | None = None) -> Graph:
        return Graph(
            self._forward_to_logits if shape in self._with_logits else self._forward,
            self._graph_inputs(self._no_requests(), shape, 1, buffers, capacity=self._state.longest),
            pool,
            piecewise=self.plan.is_piecewise(shape),
            host_params=self._host_params,
            buffers=buffers.tensors if buffers else (),
        )

    def capture(self) -> None:
        """Captures all graphs. The largest goes first, so that the others can reuse its memory."""
        self.pool = pool = self._backend.graph_pool()
        in_place = self._backend.shares_host_memory and self._hooks.borrow_inputs and not self._backend.int32_lengths
        empty, groups = self._no_requests(), self.caches.accesses
        self._buffers = {
            shape: InputBuffers(self._state, shape, groups, self._query_bound(empty, shape, captured=True))
            for shape in self._whole_shapes
            if in_place and not shape.mixed
        }
        self.graphs = {shape: self._capture(shape, pool, self._buffers.get(shape)) for shape in self.plan.shapes[::-1]}
        self._repeatable = set(filter(self._needs_only_its_buffers, self._buffers))

    def _needs_only_its_buffers(self, shape: Shape) -> bool:
        """Whether no Python has to run before or in this graph, once its buffers are written."""
        graph, caches = self.graphs[shape], self.caches
        if self._verify_every or caches.check_ranges_every or self.before_whole_graph or graph.callbacks or graph.tasks:
            return False
        if caches.states or any(access.placements for access in caches.accesses.values()):
            return False
        return self._hooks.are_skippable and self._buffers[shape].are_all_of(graph.inputs)

    def padding_pass(self) -> None:
        """A pass over nothing but padding."""
        forward = self._forward_to_logits if self._with_logits else self._forward
        forward(self._inputs(self._no_requests(), self.plan.eager(Shape(1, 1)), longest=1, captured=True))

    def measure(self, max_tokens: int, *, has_weights: bool = True) -> tuple[int, int]:
        """Bytes for the graphs, and for the largest eager step. The passes are recorded, not run."""
        pool, shapes = self._backend.graph_pool(), self.plan.shapes
        for shape in sorted({*shapes[-1:], *self._whole_shapes[-1:], *self._with_logits[-1:]}, reverse=True):
            self._capture(shape, pool)
        tokens = -(-max_tokens // self._ranks.prefill_context.size)
        return pool.size + self._block_table_bytes(), self.measure_prefill(tokens, has_weights=has_weights)

    def _block_table_bytes(self) -> int:
        """Each graph has block tables that fit the longest request. On the host, only their used part takes memory."""
        if self._backend.shares_host_memory:
            return 0
        columns = sum(-(-self._state.longest // self._state.tables[group].block_size) for _, group in self.caches.slots)
        return 4 * columns * sum(shape.requests for shape in self._whole_shapes)

    def measure_prefill(self, tokens: int, cached: int = 0, *, has_weights: bool = True) -> int:
        """Bytes for an eager pass over one prompt's chunk."""
        pool, length, zero = self._backend.graph_pool(), np.array([min(tokens, self.max_len)]), np.array([0])
        self._state.tokens.reserve(self._state.padding_row, tokens + cached + 1)
        prompt = Batch(
            request_ids=[""],
            rows=np.array([self._state.padding_row]),
            query_lens=length,
            draft_lens=zero,
            prefill_lens=length + cached,
            anchors=torch.zeros_like(self._state.computed),
            offsets=zero + cached,
            positions_bound=zero + cached,
            exact=True,
            hidden=self.model.hidden_input,
        )
        inputs = self._inputs(prompt, Shape(tokens, 1), prompt.num_tokens + cached, captured=False)
        try:
            Graph(self._forward, inputs, pool)
        except Refusal:  # a model that cannot be recorded can still run without graphs
            if has_weights:
                return peak_bytes(lambda: self._forward(inputs))
            warn(f"the {self.name}'s activations are counted only in part, as its pass cannot be recorded")
        return pool.size
