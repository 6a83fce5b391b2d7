"""An implementation is a method marked `@hookimpl`, and may take any subset of a hook's arguments.
`classify`, `split`, `split_cache`, `build_metadata` and `update_graph` go to one plugin at a time, without wrappers.

Hooks fire on the worker's own thread, on every rank that holds the model in question. Ranks that are given
the same batch must answer alike, so an answer must not depend on time or chance.
"""

import pluggy

from runner_strategies.attention import CacheAccess
from runner_strategies.batch import Batch, Ints, ModelInputs, Sequences, Share
from runner_strategies.engine import ModelTraits
from runner_strategies.graphs import CapturedGraph
from runner_strategies.speculation import Drafts, Verified

PROJECT = "runner_core"
hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


class Decisions:
    """The five decisions of a step. They see whole batches, and never fire inside a capture."""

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
        that the one before it kept. A part keeps decoding requests first, carries its rows of `batch.hidden`,
        and may be empty. The runner pads the parts of all ranks to one shape.
        """

    @hookspec(firstresult=True)
    def build_metadata(self, batch: Batch, sequences: Sequences, captured: bool) -> object:
        """What this plugin's layers in one cache group need for a pass; they find it in their slot.

        Fires on the plugin that owns the layers, also once before each capture. When `captured`, the
        layers will be replayed: `sequences` is padded, and the result must be tensors and `Lengths`
        in attrs records or tuples, with any other value equal to what it was at capture. The batch may be
        empty, and unless it is `exact`, its `positions_bound` may overshoot.
        """

    @hookspec
    def update_graph(self, graph: CapturedGraph, inputs: ModelInputs) -> None:
        """Brings a graph up to date with a step, just before it is replayed.

        Fires on the one graph-update plugin, for the target and for a drafter. `inputs` has the graph's shape.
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
    def split_cache(self, access: CacheAccess, interleave: int | None) -> CacheAccess | None:
        """How layers reach a cache group when ranks share its tokens or its storage, or None to leave `access`.

        Fires for each group whenever a model is given its cache. Plugins apply in the profile's order. With an
        `interleave`, the scheduler expects decode-context ranks to store that many positions each in turn;
        without one, every rank stores all.
        """


class Lifecycle:
    """Fired as the scheduler's changes are applied, before the step that they belong to."""

    @hookspec
    def request_receiving(self, request_id: str) -> None:
        """A connector began to fetch the request's cache. It is added in this step, a later one, or never."""

    @hookspec
    def request_added(self, request_id: str, row: int) -> None:
        """A request took a row. One that resumes after a preemption is added anew."""

    @hookspec
    def request_rewound(self, request_id: str, row: int, position: int) -> None:
        """The scheduler disowned the request's cache from `position` on; it will be computed again."""

    @hookspec
    def request_preempted(self, request_id: str, row: int) -> None:
        """A request lost its row and its cache, and may come back."""

    @hookspec
    def request_finished(self, request_id: str, row: int | None) -> None:
        """A request ended or was aborted. It has no row if it was waiting."""
