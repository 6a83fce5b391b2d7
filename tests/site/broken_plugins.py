"""One plugin for each kind of fault that other runners shipped and that a plugin can cause here."""

import os
import signal

import numpy as np
import torch
from attrs import evolve

from runner_backends import HostBackend
from runner_plugins.attention.gqa import GQA, GQALayer
from runner_plugins.attention.mla import MLA
from runner_plugins.attention.recurrent import GDN
from runner_plugins.attention.sfa import SFA
from runner_plugins.parallel.dcp import DCP
from runner_plugins.proposers import MTP
from runner_strategies import Backend, Drafts, Lengths, Partial, Phase, Plugin, Proposer, hookimpl, kernel


class PrefillTakenForDecode(Plugin):
    role = "classify"

    @hookimpl
    def classify(self, batch):
        return np.where(batch.query_lens <= 1 + self.engine.max_drafts, Phase.DECODE, Phase.UNDECIDED)


class RecomputedTokenTakenForPrefill(Plugin):
    role = "classify"

    @hookimpl
    def request_receiving(self, request_id):
        pass


class PaddingSlotWraps(GQA):
    def make_layers(self, site, prepare):
        self.layer = super().make_layers(site, prepare)[0]
        return [self.layer]

    @hookimpl
    def build_metadata(self, sequences):
        blocks, _, size, _ = self.layer._cache.keys.shape
        return evolve(sequences, slots=torch.where(sequences.slots < 0, blocks * size - 1, sequences.slots))


class DraftsAdvancePadding(GQA):
    @hookimpl
    def build_metadata(self, batch, sequences):
        if not (batch.token_shift and batch.num_tokens):
            return sequences
        return evolve(sequences, slots=torch.where(sequences.slots < 0, sequences.slots[0] - 4, sequences.slots))


class StaleAfterTheBatchShrinks(MTP):
    """Keeps hidden states by place in the batch."""

    kept = None

    def next_pass(self, newest, features):
        if self.kept is not None and len(self.kept) > len(features):
            features = self.kept[: len(features)]
        self.kept = features.clone()
        return super().next_pass(newest, features)


class StaleHostLengths(Plugin):
    role = "graph_update"
    host_params = True

    @hookimpl
    def update_graph(self, graph, inputs):
        graph.copy_inputs(inputs)


class MasksByMultiplying(GQA):
    class Layer(GQALayer):
        def attend(self, query, keys, values, out):
            super().attend(query, keys, values, out)
            out += 0 * self._cache.values[0, 0, 0]

    def make_layers(self, site, prepare):
        return [self.Layer(site, self.backend)]


class IgnoresTheDraftersLimit(MTP):
    @hookimpl
    def propose(self, verified, count):
        drafts = super().propose(verified, count)
        return drafts and Drafts(drafts.tokens)


class SlotBufferTooSmall(GQA):
    @hookimpl
    def build_metadata(self, batch, sequences):
        if batch.draft_lens.any():
            torch.empty(self.engine.max_requests)[: len(sequences.slots)] = sequences.slots
        return sequences


class UnbudgetedScratch(MLA):
    def make_layers(self, site, prepare):
        self.workspace = self.engine.max_model_len
        return super().make_layers(site, prepare)

    def scratch_bytes(self):
        return 0


class AssumesEvenQueries(SFA):
    @hookimpl
    def build_metadata(self, batch, sequences):
        if batch.num_decodes == len(batch.rows) > 1:
            starts = (torch.arange(len(sequences.query_starts.device)) * batch.query_lens[0]).clamp(
                max=batch.num_tokens
            )
            sequences = evolve(sequences, query_starts=Lengths(starts))
        return super().build_metadata(sequences)


class LaterDraftsReadAnotherRequest(MTP):
    def next_pass(self, newest, features):
        return super().next_pass(newest, features.roll(1, 0))


class DraftStepsShareLengths(GQA):
    """Later draft steps see the lengths of the step before."""

    last = None

    @hookimpl
    def build_metadata(self, batch, sequences, captured):
        same_step = captured and batch.token_shift and self.last and self.last[0] is batch.anchors
        if same_step and batch.num_tokens and self.last[1].device.shape == sequences.kv_lens.device.shape:
            return evolve(sequences, kv_lens=self.last[1])
        self.last = batch.anchors, sequences.kv_lens
        return sequences


class _Counting(Proposer):
    """Drafts from a count that it keeps for each row, where it should have read the request's length."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.seen = np.zeros(self.engine.max_requests, dtype=np.int64)
        self.received = set()

    def starts_from(self, request_id, position):
        return position

    @hookimpl
    def request_receiving(self, request_id):
        self.received.add(request_id)

    @hookimpl
    def request_added(self, row):
        self.seen[row] = -1

    @hookimpl
    def propose(self, verified, count):
        batch = verified.batch
        for request_id, row, position in zip(batch.request_ids, batch.rows, batch.positions_bound, strict=True):
            if self.seen[row] < 0:
                self.seen[row] = position - self.starts_from(request_id, position)
        missed = torch.from_numpy(self.seen[verified.following.rows])
        return Drafts(missed[:, None].expand(-1, count))


class StateMissingAfterHandOff(_Counting):
    def starts_from(self, request_id, position):
        return 0 if request_id in self.received else position


class StateMissingAfterPrefixHit(_Counting):
    def starts_from(self, request_id, position):
        return position if request_id in self.received else 0


class StateOutlivesPreemption(_Counting):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.preempted = set()

    @hookimpl
    def request_preempted(self, request_id):
        self.preempted.add(request_id)

    def starts_from(self, request_id, position):
        return position - (request_id in self.preempted)


class PlaceholdersAsDrafts(Proposer):
    @hookimpl
    def propose(self, verified, count):
        rows = len(verified.following.rows)
        return Drafts(torch.full((rows, count), -1), np.zeros(rows, dtype=np.int64))


class DraftsPassTheLengthLimit(Proposer):
    @hookimpl
    def propose(self, verified, count):
        table = torch.zeros(self.engine.max_model_len, dtype=torch.int64)
        newest = verified.following.anchors[verified.following.rows]
        return Drafts(table[newest[:, None] + 1 + torch.arange(count)])


class EmptyShardSpoilsTheMerge(DCP):
    def __init__(self, options, engine, backend):
        super().__init__(options, engine, backend)
        backend.merge = self.merge

    @staticmethod
    def merge(first, second):
        lse = torch.logaddexp(first.lse, second.lse)
        # An empty share's output is 0 / 0 unless a kernel takes care.
        parts = [(p.out / p.lse.isfinite()[..., None]) * (p.lse - lse).exp()[..., None] for p in (first, second)]
        return Partial(parts[0] + parts[1], lse)


class StaleLengthsAfterRejection(GQA):
    """Takes the host's bound for the position itself."""

    @hookimpl
    def build_metadata(self, batch, sequences):
        lengths = torch.zeros_like(sequences.kv_lens.device)
        lengths[: len(batch.rows)] = torch.from_numpy(batch.positions_bound + batch.query_lens)
        return evolve(sequences, kv_lens=Lengths(lengths))


class SlotBeyondTheCache(GQA):
    """Only padding has one, and only a graph has padding."""

    @hookimpl
    def build_metadata(self, sequences):
        return evolve(sequences, slots=torch.where(sequences.slots < 0, 1 << 20, sequences.slots))


class BlockBeyondTheCache(GQA):
    """Marks what is not allocated with a large number. No result shows it."""

    @hookimpl
    def build_metadata(self, sequences):
        return evolve(sequences, block_table=torch.where(sequences.block_table < 0, 1 << 20, sequences.block_table))


class LengthBeyondTheTable(GQA):
    @hookimpl
    def build_metadata(self, batch, sequences):
        return evolve(sequences, kv_lens=Lengths(sequences.kv_lens.device + (1 << 30) * bool(batch.num_decodes)))


class _Misshapen(Proposer):
    @hookimpl
    def propose(self, verified, count):
        return self.answer(torch.zeros(len(verified.following.rows), count, dtype=torch.int64))


class BareTensorAsDrafts(_Misshapen):
    answer = staticmethod(lambda tokens: tokens)


class NumpyDrafts(_Misshapen):
    answer = staticmethod(lambda tokens: Drafts(tokens.numpy()))


class FloatDrafts(_Misshapen):
    answer = staticmethod(lambda tokens: Drafts(tokens.float()))


class TooManyLengths(_Misshapen):
    answer = staticmethod(lambda tokens: Drafts(tokens, np.zeros(len(tokens) + 1, dtype=np.int64)))


class BatchAsShare(Plugin):
    role = "context_parallel"

    @hookimpl
    def split(self, batch):
        return batch


class FaultyDevice(HostBackend):
    """One of its kernels ends the process, and another gives wrong results."""

    dtypes = (torch.float32,)

    @kernel(Backend.merge)
    def crashing_merge(self, first, second):
        os.kill(os.getpid(), signal.SIGKILL)

    @kernel(Backend.peaks)
    def wrong_peaks(self, logits, out):
        out.zero_()

    def versions(self):
        return {"device": "a faulty one"}


class ForgetsToRollBack(GDN):
    """It goes on from the state after a request's last draft, even if that was rejected."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.latest = {}

    @hookimpl
    def build_metadata(self, batch, sequences):
        slots, sources = sequences.states, sequences.states.sources.clone()
        for index, request_id in enumerate(batch.request_ids[: batch.num_decodes]):
            if batch.positions_bound[index] >= batch.prefill_lens[index]:
                sources[index] = self.latest[request_id]
        self.latest.update(zip(batch.request_ids, slots.last_targets().tolist(), strict=False))
        return evolve(slots, sources=sources)
