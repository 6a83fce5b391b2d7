"""The hooks through which the runner calls its plugins.

An implementation is a method marked `@hookimpl`, and may take any subset of a hook's arguments.
`classify`, `split`, `begin_pass`, `model_inputs`, `avoid_graph`, `split_cache`, `dispatch_experts`, `build_metadata`,
`update_graph`, `edits_logits` and `edit_logits` go to one plugin at a time, without wrappers. They go in the profile's
order, except that a method marked `trylast` comes after the others.

Hooks fire on the worker's own thread, on every rank that holds the model in question. Ranks that are given
the same batch must answer alike, so an answer must not depend on time or chance.

`build_metadata`, `model_inputs`, `update_graph` and the placements of `split_cache` are given new tensors in each pass.
A top-level package may set `BORROWS_INPUTS = True`, as a promise that the methods which it defines for these hooks
neither change those tensors nor keep them beyond the pass. If all of them promise that, the `cpu` backend's decode
steps are cheaper: the hooks still fire, but on the graph's own buffers, in which `block_table` may not be contiguous.

*Steady decoding* is a run of steps in which the same requests each compute one token after their prompts, without
drafts. If inputs are borrowed, and every method for `classify`, `split`, `begin_pass`, `model_inputs`, `avoid_graph`,
`build_metadata` and `update_graph` is marked `@skippable`, only the first such step fires them. The later ones just
move the graph's buffers on by one position. One unmarked method, a placement, or a new tensor in the metadata
keeps all of these hooks firing in every step.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import pluggy
from torch import Tensor

from runner_strategies.attention import CacheAccess
from runner_strategies.batch import Batch, ModelInputs, Sequences, Share
from runner_strategies.cache_formats import CacheFormat, CacheSite
from runner_strategies.engine import ModelTraits
from runner_strategies.experts import Dispatcher, ExpertSite
from runner_strategies.graphs import CapturedGraph
from runner_strategies.lengths import Ints
from runner_strategies.sampling import SampledRows
from runner_strategies.speculation import Drafts, Verified
from runner_strategies.weights import Prepare, Weight

PROJECT = "runner_core"
hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a plugin's method as its implementation of the hook with the same name."""
hookspec = pluggy.HookspecMarker(PROJECT)
Method = TypeVar("Method", bound=Callable[..., object])


def skippable(method: Method) -> Method:
    """Marks a hook's implementation as one that [steady decoding](hooks.md) need not call.

    It promises that the method would answer as it did in the step before, and would do nothing else that matters.
    Tensors that it only passes on are kept up to date. An override does not inherit the mark.
    """
    vars(method)["is_skippable"] = True
    return method


class Decisions:
    """The decisions of a step. They see whole batches, and never fire inside a capture."""

    @hookspec
    def classify(self, batch: Batch) -> Ints | None:
        """A `Phase` for each request, before the batch is ordered.

        Fires once in each step that has tokens. The first plugin in the profile to decide a request wins;
        one that nobody decides is prefill. A prompt with nothing cached must not be called decode.
        """

    @hookspec
    def split(self, batch: Batch) -> Share | None:
        """This rank's part of a classified batch, or None to keep all of it.

        Fires before each pass of the target or a drafter. Plugins apply in the profile's order, each to the part
        that the one before it kept. A part must have its decoding requests first and its own rows of `batch.hidden`.
        It may be empty. The runner pads the parts of all ranks to one shape.
        """

    @hookspec
    def begin_pass(self, batch: Batch, is_draft: bool) -> None:
        """A pass is about to run on this rank's part of a batch. Tensors that a graph reads may be changed in place.

        Fires on all the ranks that share experts together, so it may call their collectives. The batch is empty on a
        replica that runs only because another needs its experts.
        """

    @hookspec
    def model_inputs(
        self, batch: Batch, token_ids: Tensor, positions: Tensor, is_draft: bool
    ) -> Mapping[str, Tensor] | None:
        """Further inputs of a pass, by the keyword under which the model takes them, such as `inputs_embeds`.

        Fires before each pass, on this rank's part of the batch. Both tensors are [T], with padding after the batch's
        tokens. It also fires before a capture or a measurement, with an empty batch and perhaps without weights.
        For a given T, the answer must always have the same names and shapes. The plugin may also write buffers of its
        own that its layers read.
        """

    @hookspec
    def avoid_graph(self, batch: Batch, is_draft: bool) -> str | None:
        """Why this pass must run eagerly, or None. Fires before a whole graph would be replayed."""

    @hookspec(firstresult=True)
    def build_metadata(self, batch: Batch, sequences: Sequences, captured: bool) -> object:
        """What this plugin's layers in one cache group need for a pass; they find it in their slot.

        Fires on each plugin that owns layers, once for each of its cache groups. It also fires before each capture,
        with an empty batch. If `captured` is true, the layers will be replayed from a graph and `sequences` is padded.
        The result must then consist of tensors and `Lengths` in attrs records or tuples. Any other value in it must
        stay what it was at capture. `batch.positions_bound` may be too high unless `batch.exact` is true.
        """

    @hookspec
    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        """Brings a graph up to date with a step, just before it is replayed.

        Fires on the one graph-update plugin, for the target and for a drafter. `inputs` has the graph's shape.
        """

    @hookspec
    def edits_logits(self, request_id: str, row: int, tokens: Sequence[int], prompt_len: int) -> bool | None:
        """Whether the plugin will change this request's logits. Fires when the request takes a row, with its tokens."""

    @hookspec
    def edit_logits(self, logits: Tensor, sampled: SampledRows) -> None:
        """Changes the float32 logits of a whole step in place, at drafts' positions too.

        Fires if `edits_logits` has named a request that samples in this step. It comes after the grammar, biases,
        penalties and bad words, and before the thinking budget and the temperature.
        """

    @hookspec(firstresult=True)
    def read_out(self, batch: Batch, hidden: Tensor) -> Sequence[Tensor | None] | None:
        """Each request's result from the pass's [T, width] hidden states, or None for one that is not finished.

        Fires in place of sampling, on the last pipeline stage of an engine that does not generate.
        """

    @hookspec(firstresult=True)
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        """Up to `count` drafts for each request that sampled, or None for no drafts.

        Fires after every step, also with a `count` of 0, so that a draft model can keep its cache whole.
        Drafts cannot change the output, only how fast it comes. Every id must be in the vocabulary. A request may
        come with its start already cached, by a prefix hit or a connector, so earlier steps may not have shown it.
        """


class StartUp:
    """These fire before any step."""

    @hookspec(firstresult=True)
    def serves_attention(self, model: ModelTraits) -> str | None:
        """Why this plugin takes the model's attention layers, or None to leave them to the next.

        Fires for the target and for a draft model, before weights load and before the process groups exist.
        """

    @hookspec
    def claim_layers(self, model: ModelTraits) -> Collection[int] | None:
        """The indices of the decoder layers that this plugin takes, if it takes only some.

        Fires on each plugin in `strategies.attention`, before `serves_attention`. The first claim on a layer wins.
        The layers that nobody claims go to the first plugin that serves the model.
        """

    @hookspec(firstresult=True)
    def serves_states(self, model: ModelTraits) -> str | None:
        """Why this plugin takes the model's recurrent layers, or None to leave them to the next.

        It takes them wherever they are, beside the plugin that serves attention. Fires after `serves_attention`, for a
        target that has such layers, unless a plugin that supports `recurrent_layers` owns layers already.
        """

    @hookspec(firstresult=True)
    def cache_format(self, site: CacheSite) -> CacheFormat | None:
        """How a layer's cache is stored, or None to leave it to the next plugin.

        Fires for each cache of the target and the draft model, once they have loaded. Weight formats are asked before
        features. If nobody answers, the cache has the model's type. Scales may be on the host.
        """

    @hookspec(firstresult=True)
    def convert_table(self, weight: Weight) -> Weight | None:
        """What to use in place of an unquantised embedding or output layer, or None to leave it.

        Fires once for each such weight, or for two that are tied. It may be on the meta device. A format that only
        the draft model has is not asked about the target's.
        """

    @hookspec
    def load_weights(self, prepare: Prepare) -> None:
        """Loads weights of the plugin's own. Those that it passes through `prepare` count in the memory plan.

        Fires once on every rank, after the models have loaded. It also fires for `runner-core explain`.
        """

    @hookspec
    def split_cache(self, access: CacheAccess, interleave: int | None) -> CacheAccess | None:
        """How layers reach a cache group when ranks share its tokens or its storage, or None to leave `access`.

        Fires for each group whenever a model is given its cache. Plugins apply in the profile's order. If `interleave`
        is a number, the decode-context ranks take turns to store that many positions. If it is None, every rank
        stores every position.
        """

    @hookspec(firstresult=True)
    def expert_slots(self, experts: int, is_draft: bool) -> int | None:
        """How many experts each rank is to have room for, in a layer of this many. None leaves vLLM's division.

        Fires for each layer whose experts are spread over ranks. Slots are then numbered rank by rank, and those beyond
        a rank's own experts start as copies of them. The plugin must turn experts into slots in `dispatch_experts`.
        """

    @hookspec
    def dispatch_experts(self, site: ExpertSite, dispatcher: Dispatcher) -> Dispatcher | None:
        """How a layer's tokens reach their experts, or None to leave `dispatcher`.

        Fires for each layer of routed experts as it is converted. The dispatch plugin is asked first, and is given one
        that applies only this rank's experts. Then each feature may wrap what the plugin before it made.
        """


class Lifecycle:
    """Fired as the scheduler's changes are applied, before the step that they belong to."""

    @hookspec
    def request_receiving(self, request_id: str) -> None:
        """A connector began to fetch the request's cache. It is added in this step, a later one, or never."""

    @hookspec
    def request_added(self, request_id: str, row: int, prompt_len: int, cache_salt: str | None) -> None:
        """A request took a row. One that resumes after a preemption is added anew, and has output after its prompt.

        Requests may share what a plugin has learnt only if their `cache_salt` is equal. It is empty for a request
        without one. It is None if the engine's scheduler does not pass salts on; such a request may share nothing.
        """

    @hookspec
    def request_rewound(self, request_id: str, row: int, position: int) -> None:
        """The request's cache is invalid from `position` on, as after a failed transfer. It will be computed again."""

    @hookspec
    def request_preempted(self, request_id: str, row: int) -> None:
        """A request lost its row and its cache, and may come back."""

    @hookspec
    def request_finished(self, request_id: str, row: int | None) -> None:
        """A request ended or was aborted. It has no row if it was waiting."""

    @hookspec
    def weights_replaced(self) -> None:
        """The models have new weights, and all that their layers hold is as just after loading. Fires between steps."""
