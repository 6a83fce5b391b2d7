"""A third party's plugins, found through the dist-info folder beside this file."""

import numpy as np
import torch
from attrs import evolve

from runner_plugins.attention.gqa import GQA, GQALayer
from runner_strategies import Drafts, Phase, Plugin, Proposer, Share, hookimpl, starts_of


class Watcher(Plugin):
    """Notes what it is told."""

    role = "classify"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.events, self.batches = [], []

    @hookimpl
    def split(self, batch):
        self.batches.append(batch)

    @hookimpl
    def request_added(self, request_id):
        self.events.append(("added", request_id))

    @hookimpl
    def request_rewound(self, request_id, position):
        self.events.append(("rewound", request_id, position))

    @hookimpl
    def request_preempted(self, request_id):
        self.events.append(("preempted", request_id))

    @hookimpl
    def request_finished(self, request_id):
        self.events.append(("finished", request_id))


class AllPrefill(Plugin):
    role = "classify"

    @hookimpl
    def classify(self, batch):
        return np.full(len(batch.rows), Phase.PREFILL)


class ReversedRows(Plugin):
    """Computes the requests back to front, as a share that must be put in order again."""

    role = "context_parallel"

    @hookimpl
    def split(self, batch):
        part = batch.take(np.arange(len(batch.rows))[::-1])
        starts = starts_of(part.query_lens)
        back = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in reversed(range(len(part.rows)))])
        return Share(part, lambda tensor: tensor[torch.from_numpy(back)])


class NoUpdate(Plugin):
    role = "graph_update"


class NoTasks(Plugin):
    role = "graph_update"
    host_params = True

    @hookimpl
    def update_graph(self, graph, inputs):
        graph.copy_inputs(inputs)


class Scripted(Proposer):
    """Knows the right answers, and gets as many drafts right as `right(position)` says."""

    answers = ()  # whole token sequences, prompt included
    right = staticmethod(lambda position: position % 5)
    offered = staticmethod(lambda position: 99)
    wrong = staticmethod(lambda token: token ^ 1)

    @hookimpl
    def propose(self, verified, count):
        drafts, lengths = torch.zeros(len(verified.following.rows), count, dtype=torch.int64), []
        for row, history in zip(drafts, verified.histories(), strict=True):
            known = len(history)
            answer = next((tokens for tokens in self.answers if tokens[:known] == history.tolist()), [])
            for index, token in enumerate(answer[known : known + count]):
                row[index] = self.wrong(token) if index == self.right(known) else token
            lengths.append(self.offered(known))
        return Drafts(drafts, np.array(lengths, dtype=np.int64))


class Misspelt(Plugin):
    role = "classify"

    @hookimpl
    def clasify(self, batch):
        return None


class FailsOnRank1(Plugin):
    role = "classify"

    @hookimpl
    def classify(self, batch):
        if self.ranks.tensor.rank == 1:
            raise ArithmeticError("only here")


class Raises(Plugin):
    role = "classify"

    @hookimpl
    def classify(self, batch):
        raise KeyError("lost")


class TooFewPhases(Plugin):
    role = "classify"

    @hookimpl
    def classify(self, batch):
        return np.zeros(1)


class RaisesAtOnce(AllPrefill):
    def __init__(self, *arguments):
        raise ZeroDivisionError


class LostAdapter(AllPrefill):
    vllm_adapter = "an_adapter_that_does_not_exist"


class FromTheFuture(AllPrefill):
    contract = 2


class KeepsLengths(Plugin):
    role = "graph_update"

    @hookimpl
    def update_graph(self, graph, inputs):
        stale = evolve(inputs.metadata[0], kv_lens=graph.inputs.metadata[0].kv_lens)
        graph.copy_inputs(evolve(inputs, metadata=(stale,)))


class ReadsOnHost(GQA):
    """Cannot be recorded, and takes memory after the place where recording stops."""

    SCRATCH = 1 << 24

    class Layer(GQALayer):
        def attend(self, query, keys, values, out):
            self.slot.value.kv_lens.device.tolist()
            torch.zeros(ReadsOnHost.SCRATCH, dtype=torch.int8)
            super().attend(query, keys, values, out)

    def make_layers(self, site, prepare):
        return [self.Layer(site, self.backend)]
