"""The records that describe one step. In shapes, R is the number of requests and T the number of tokens."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies.lengths import Ints, Lengths
from runner_strategies.recurrence import StateSlots


class Phase(IntEnum):
    """What a `classify` hook says about one request."""

    UNDECIDED = 0
    """Leave the request to the next classifier. A request that no classifier decides is prefill."""
    DECODE = 1
    """The request goes to the front of the batch. A batch of only such requests can replay a decode graph."""
    PREFILL = 2
    """The request goes after the decoding ones, and later classifiers cannot change that."""


@frozen(eq=False, kw_only=True)
class Batch:
    """Which tokens one forward pass computes. Arrays are on the host; tensors are on the device.

    A batch holds no token ids. The runner keeps them in a table with one row for each request, and a batch says which
    part of each row to read. A request's *query* is the consecutive tokens that the pass computes for it. Queries are
    packed one after another, without padding between them.

    The first token of request `i` is at position `anchors[rows[i]] + offsets[i]`. That sum is left to the device,
    because with async scheduling the host does not know yet how many drafts the last step accepted. The host has
    `positions_bound`, which assumes that all were accepted.

    For example, request "a" had 10 tokens cached. Its last step computed one token and three drafts, and one draft was
    accepted. Now it has two new drafts. Request "b" has a prompt of 100 tokens, and computes the first 64:

        request_ids     = ["a", "b"]
        rows            = [5, 2]
        query_lens      = [3, 64]
        draft_lens      = [2, 0]
        prefill_lens    = [8, 100]
        anchors[rows]   = [12, 0]    # on the device: 10 + 1 token + 1 accepted draft
        offsets         = [0, 0]
        positions_bound = [14, 0]    # on the host: 10 + 1 token + 3 drafts
        exact           = False
        num_decodes     = 1

    The pass computes positions 12 to 14 of "a" and 0 to 63 of "b". `samples` is `[True, False]`.
    """

    request_ids: list[str]
    """[R] The scheduler's id of each request. An id may repeat in a batch that a `split` hook has cut up."""
    rows: Ints
    """[R] Each request's row in the runner's state. A request keeps its row until it finishes or is preempted."""
    query_lens: Ints
    """[R] The number of tokens to compute for each request, drafts included."""
    draft_lens: Ints
    """[R] How many tokens at the end of each query are drafts."""
    prefill_lens: Ints
    """[R] The number of tokens that each request was added with: its prompt, plus its output if it was preempted."""
    anchors: Tensor
    """[rows of the state] The position from which `offsets` counts. Index it with `rows`.

    In the scheduler's batch it is the number of tokens that each request has cached, vLLM's `num_computed_tokens`.
    Reading it on the host waits for the device.
    """
    offsets: Ints
    """[R] The distance from each request's anchor to its first token.

    It is 0 in the scheduler's batch, and grows in a proposer's later passes and in the later pieces of a split query.
    """
    positions_bound: Ints
    """[R] An upper bound on the position of each request's first token, which the host knows without waiting."""
    exact: bool
    """Whether `positions_bound` holds the true positions. It does unless drafts may still be in flight."""
    num_decodes: int = 0
    """The number of decoding requests, which come first in the batch. It is 0 until the batch is classified."""
    token_shift: int = 0
    """Position `p` is fed the token at `p + token_shift`. It is 1 for Eagle and MTP heads, and otherwise 0."""
    hidden: Tensor | None = None
    """[T, width] Hidden states that a draft head or a later pipeline stage takes as input."""

    @property
    def num_tokens(self) -> int:
        """T, the sum of `query_lens`."""
        return sum(self.query_lens.tolist())

    @property
    def samples(self) -> NDArray[np.bool_]:
        """[R] Whether each request samples a token in this step. Only an unfinished chunked prefill does not."""
        return self.positions_bound + self.query_lens >= self.prefill_lens

    def advanced(self, tokens: int) -> "Batch":
        """Returns the same batch with every query moved `tokens` positions further on."""
        return evolve(self, offsets=self.offsets + tokens, positions_bound=self.positions_bound + tokens)

    def take(self, indices: Ints) -> "Batch":
        """Returns a batch of the requests at `indices`, in that order.

        Its `num_decodes` is 0 and it has no `hidden`.
        """
        return evolve(
            self,
            request_ids=[self.request_ids[index] for index in indices],
            rows=self.rows[indices],
            query_lens=self.query_lens[indices],
            draft_lens=self.draft_lens[indices],
            prefill_lens=self.prefill_lens[indices],
            offsets=self.offsets[indices],
            positions_bound=self.positions_bound[indices],
            num_decodes=0,
            hidden=None,
        )


@frozen(eq=False)
class Share:
    """One rank's part of a batch, as the `split` hook returns it."""

    batch: Batch
    """The queries that this rank computes."""
    restore: Callable[[Tensor], Tensor]
    """Turns this rank's results, [its tokens, width], into those of the whole batch, [T, width], in the batch's order.

    Every rank calls it after the pass, so it may use collectives.
    """


@frozen(eq=False)
class Sequences:
    """Where a batch's new tokens and cached tokens lie in one KV cache group.

    It corresponds to vLLM's `CommonAttentionMetadata`. For example, blocks hold 4 tokens. The first request decodes
    position 5, and has blocks 7 and 2. The second computes a new prompt of 3 tokens, in block 9:

        query_starts = [0, 1, 4]
        kv_lens      = [6, 3]
        block_table  = [[7, 2], [9, -1]]
        slots        = [9, 36, 37, 38]    # 2 * 4 + 1, then 9 * 4 + 0, 1 and 2

    For a graph, R and T are padded to the graph's shape. Padding requests have no tokens. Padding tokens come last,
    belong to no request, and have a negative slot.
    """

    query_starts: Lengths
    """[R + 1] The index of each request's first token, and then the total. vLLM calls it `query_start_loc`."""
    kv_lens: Lengths
    """[R] The number of cached tokens of each request, this step's included. vLLM calls it `seq_lens`."""
    block_table: Tensor
    """[R, blocks] Each request's cache blocks in order, as int32, with -1 where none is allocated.

    In a graph, the columns beyond a request's length may hold old values.
    """
    slots: Tensor
    """[T] Where each token's keys and values go: `block * block_size + offset`. vLLM calls it `slot_mapping`.

    A negative slot is not written.
    """
    visible: Lengths | None = None
    """[T] How many of its request's cached tokens each token may attend to, counted from the first.

    None means the usual causal mask, in which a request's queries are its last keys. Decode context parallelism sets
    it, because a rank then stores only some of the keys.
    """
    pooled: bool = False
    """Whether the requests are those of several ranks, as when prefill and decode context parallelism are both on.

    They then do not match the batch's requests. Attend to all of them in one call, and do not call `read_keys`.
    """
    states: StateSlots | None = None
    """In a group of recurrent layers, where the states are read and written. Use it in place of `block_table` and
    `slots`: it follows prefix hits and transfers, and leaves no trace of a rejected draft."""

    @property
    def max_query_len(self) -> int | None:
        """A bound on the length of a query, if the host has one. With a bound, only padding requests are empty."""
        return self.query_starts.longest_run

    def first(self, requests: int, tokens: int) -> "Sequences":
        """Returns a view of the first `requests` requests and the first `tokens` tokens, such as the decoding ones.

        The view keeps neither `pooled` nor `states`.
        """
        return Sequences(
            self.query_starts.first(requests + 1),
            self.kv_lens.first(requests),
            self.block_table[:requests],
            self.slots[:tokens],
            None if self.visible is None else self.visible.first(tokens),
        )


@frozen(eq=False)
class ModelInputs:
    """Everything that one forward pass reads, apart from the weights and the KV cache. T includes padding."""

    token_ids: Tensor
    """[T] The id of each token."""
    positions: Tensor
    """[T] The position of each token in its request."""
    hidden: Tensor | None
    """[T, width] The batch's `hidden`, for a draft head or a later pipeline stage."""
    metadata: tuple[object, ...]
    """What `build_metadata` returned for each KV cache group. It is empty for a piecewise graph."""
    keywords: tuple[tuple[str, Tensor], ...] = ()
    """What the `model_inputs` hook has added, by the name under which the model takes it."""


@frozen(eq=False)
class ModelOutput:
    """The result of one forward pass.

    After a replay these tensors lie in the graphs' memory. The same model's next pass overwrites them, so clone what
    you need for longer.
    """

    hidden: Tensor
    """[T, width] The final hidden states, from which logits are computed."""
    features: Tensor
    """[T, any width] The hidden states that a draft head takes as input. Often it is the same tensor as `hidden`."""
    logits: Tensor | None = None
    """[T, vocabulary] The logits, if the pass has computed them already."""
    tokens: Tensor | None = None
    """[T] The token sampled after each token, if the pass has sampled too."""

    def first(self, tokens: int) -> "ModelOutput":
        """Returns a view of the first `tokens` rows, which drops the padding."""
        hidden = self.hidden[:tokens]
        features = hidden if self.features is self.hidden else self.features[:tokens]
        logits, sampled = (None if padded is None else padded[:tokens] for padded in (self.logits, self.tokens))
        return ModelOutput(hidden, features, logits, sampled)
