"""Sampling and draft verification.

The noise at a position depends only on the seed, the position and the token. So a draft is simply
accepted when it equals the token sampled in its place, and drafts never change the output.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import sub
from typing import Any

import numpy as np
import torch
from attrs import evolve
from torch import Tensor

from runner_core.hooks import Hooks
from runner_core.sampling.choices import GraphDraw, SamplingTable
from runner_core.sampling.edits import PluginEdits
from runner_core.sampling.failures import Failure
from runner_core.sampling.logprobs import PromptScorer, SampledScorer, Scores
from runner_core.sampling.options import SamplerSettings, SamplingOptions
from runner_core.sampling.penalties import Penalties
from runner_core.sampling.positions import SampledPositions
from runner_core.sampling.result import Download, PendingScores, StepResult
from runner_core.sampling.rules import (
    FORBIDDEN,
    AllowedIds,
    BadWords,
    ForcedTokens,
    LogitBias,
    MinTokens,
    Rule,
    Step,
    grammar_masks,
)
from runner_core.sampling.thinking import ThinkingBudget
from runner_core.sampling.transfers import Inputs, Outputs
from runner_core.sampling.warm_up import run_every_operation
from runner_core.schedule import Grammar, NewRequest
from runner_core.state import RequestState
from runner_strategies import Batch, ModelOutput, Refusal, starts_of


def _one_token_each(batch: Batch, positions: list[int]) -> bool:
    """Whether every request computes one token, and samples the next."""
    if batch.query_lens.tolist() != [1] * len(positions):
        return False
    return max(map(sub, batch.prefill_lens.tolist(), positions), default=0) <= 1


class Sampler:
    """Turns a pass's output into tokens, verifies drafts, and writes the tokens to the request state.

    There are two paths. On a backend that shares the host's memory, the decode graph samples the tokens itself, if
    every request wants one token and has no rule, logprobs or grammar. Otherwise `_sample` does the work after the
    pass, in a number of launches that does not depend on the number of requests.
    """

    def __init__(
        self,
        state: RequestState,
        logits: Callable[[Tensor], Tensor],
        vocab_size: int,
        settings: SamplerSettings,
        hooks: Hooks | None = None,
    ) -> None:
        self._state = state
        self._backend = state.backend
        self._logits = logits
        self._vocab_size = vocab_size
        self._settings = settings
        self._masked = self._backend.upload(np.array(settings.masked_ids, dtype=np.int64))
        self._penalties, self._forced = Penalties(state, vocab_size), ForcedTokens(state, vocab_size)
        self._rules: list[Rule[Any]] = [  # in vLLM's order
            *(rule(state, vocab_size) for rule in (AllowedIds, LogitBias, MinTokens)),
            self._penalties,
            BadWords(state, vocab_size),
            *([PluginEdits(state, vocab_size, hooks)] if hooks and hooks.can_edit_logits else []),
            *([ThinkingBudget(state, vocab_size, settings.thinking)] if settings.thinking else []),
            self._forced,
        ]
        # These four are by row of the request state.
        self._special: dict[int, NewRequest] = {}  # the requests that have a rule or logprobs; most have neither
        self._scored: dict[int, SamplingOptions] = {}  # those that want their sampled tokens' logprobs
        self._prompts: dict[int, PromptScorer] = {}
        self._failed: dict[int, Failure] = {}  # reported in place of the request's next token
        self.choices = SamplingTable(state.backend, len(state.tokens), vocab_size, settings.seed)
        in_graphs = state.backend.shares_host_memory and not settings.masked_ids and not settings.count_nans
        self._graph_draw = GraphDraw(state.backend, self.choices, len(state.tokens)) if in_graphs else None
        # Set when the coming pass will sample: the row and the position of each token that it computes.
        self._armed: tuple[list[int], list[int]] | None = None
        self._had_grammar = False

    def warm_up(self) -> None:
        """Has the backend compile and allocate all that sampling needs, so that no request waits for that."""
        if not self._backend.reads_on_host:
            run_every_operation(self._backend, self._vocab_size)

    @contextmanager
    def _failing_only(self, rows: Iterable[int]) -> Iterator[None]:
        """Turns an error inside the block into a failure of these rows' requests, so that the batch goes on."""
        try:
            yield
        except Exception as error:
            refused = isinstance(error, Refusal)
            cause = str(error) if refused else f"its sampling options led to {type(error).__name__}: {error}"
            for row in rows:
                self._failed.setdefault(row, Failure(cause, by_options=refused))

    def add(self, row: int, request: NewRequest) -> None:
        """Sets up a new request. One with invalid options samples greedily, and is reported as failed."""
        with self._failing_only([row]):
            request.sampling.check_numbers()
            request.sampling.check_ids(self._vocab_size)
            self._add(row, request)
        if row in self._failed:
            self._forget_options(row)
            self.choices.set(row, SamplingOptions())

    def _add(self, row: int, request: NewRequest) -> None:
        options = request.sampling
        self.choices.set(row, options)
        for rule in self._rules:
            rule.add(row, request)
        if options.logprobs is not None or options.logprob_ids:
            self._scored[row] = options
        if PromptScorer.wanted_by(request):
            normalize = not self._settings.report_logits
            self._prompts[row] = PromptScorer(request, self._backend, self._logits, self._vocab_size, normalize)
        if row in self._scored or row in self._prompts or any(row in rule.settings for rule in self._rules):
            self._special[row] = request

    def remove(self, row: int) -> None:
        self._forget_options(row)
        self._failed.pop(row, None)

    def _forget_options(self, row: int) -> None:
        tables: list[dict[int, Any]] = [self._special, self._scored, self._prompts]
        for by_row in (*tables, *(rule.settings for rule in self._rules)):
            by_row.pop(row, None)

    def rewind(self, row: int, position: int) -> None:
        """Forgets the prompt logprobs and the rules' state that came from computing `position` and beyond."""
        if (request := self._special.get(row)) is None:
            return
        if row in self._prompts:
            self._prompts[row].rewind(position)
        for rule in self._rules:
            if row in rule.settings:
                rule.rewind(row, self._state.tokens[row, : max(position + 1, len(request.tokens))])

    def draw(self, logits: Tensor) -> Tensor | None:
        """Samples inside a decode graph, which records this call. Returns None where that is not possible."""
        return None if self._graph_draw is None else self._graph_draw(logits)

    def prepare(self, batch: Batch) -> None:
        """Decides, before the pass, whether the decode graph will sample, and gives it the parameters if so."""
        self._armed = None
        if self._graph_draw is None:
            return
        rows, positions = batch.rows.tolist(), batch.positions_bound.tolist()
        # A step's grammar arrives only after its pass, so assume that there is one if the last step had one.
        needs_sampler = self._had_grammar or self._failed or not self._special.keys().isdisjoint(rows)
        if batch.exact and not needs_sampler and _one_token_each(batch, positions):
            self._graph_draw.arm(rows, positions)
            self._armed = rows, positions
        else:
            self._graph_draw.disarm()

    @property
    def is_armed(self) -> bool:
        """Whether the pass after the last `prepare` is to draw the tokens, if its graph can."""
        return self._armed is not None

    def sample(self, batch: Batch, output: ModelOutput, grammar: Grammar | None) -> StepResult:
        """Returns the step's result. It takes the graph's tokens if they are usable, and otherwise samples now."""
        self._had_grammar = grammar is not None
        if self._graph_draw and self._armed is not None and output.tokens is not None:
            if grammar is None:
                (rows, positions), (drawn, peaks) = self._armed, self._graph_draw.read(output.tokens)
                for index, token in enumerate(drawn):
                    self._state.tokens.set_id(rows[index], positions[index] + 1, token)
                starts = range(len(drawn) + 1)
                return StepResult(batch=batch, starts=starts, sampled=lambda: drawn, peaks=lambda: [peaks])
            # An unforeseen grammar has begun. The graph's draw has masked its logits, so compute them again.
            output = evolve(output, logits=None)
        return self._sample(batch, output, grammar)

    def _sample(self, batch: Batch, output: ModelOutput, grammar: Grammar | None) -> StepResult:
        """The general path. It uploads all its arrays first, and downloads all its results last."""
        backend, settings, inputs = self._backend, self._settings, Inputs(self._backend)
        prompts = self._score_prompts(batch, output.hidden) if self._prompts else {}
        sampled = SampledPositions(batch, self._state, inputs)
        step = Step(sampled, np.zeros(size := sampled.size, dtype=np.bool_))
        if not size:
            failed = self._failures_in(batch)
            starts = sampled.starts.tolist()
            return StepResult(batch=batch, starts=starts, sampled=list, peaks=list, failed=failed, prompts=prompts)
        logits_indices = inputs.stage(sampled.logits_indices()) if size < len(output.hidden) else []
        masks = self._stage_grammar(step, grammar, inputs)
        rules = self._stage_rules(step, inputs)
        scorer, logprob_starts = self._stage_scorer(sampled, inputs)
        checks = inputs.stage(sampled.draft_checks()) if sampled.most_drafts else []
        inputs.upload()

        forced = rules.pop(self._forced, None)
        outputs = self._outputs(sampled, scorer, changed=bool(masks or rules))
        logits = self._logits_at(output, *logits_indices)
        logits = logits.contiguous() if rules else logits
        if settings.masked_ids:
            logits.index_fill_(1, self._masked, FORBIDDEN)
        # The largest logit before and after the rules shows whether the model or the options broke a row.
        peaks = outputs["peaks"].view(torch.float32).unbind()
        backend.peaks(logits, peaks[0])
        if settings.count_nans:
            outputs["nans"].copy_(torch.ne(logits, logits, out=torch.empty_like(logits)).sum(1))
        if masks:
            backend.mask_logits(logits, *masks)
        raw = scorer.rows_of(logits) if scorer and not settings.report_processed else None
        for rule, operands in rules.items():
            with self._failing_only(row for row in batch.rows.tolist() if row in rule.settings):
                rule(step, logits, operands)
        if len(peaks) > 1:
            backend.peaks(logits, peaks[1])

        tokens, logits = self.choices.sample(sampled.rows, logits, sampled.positions, peaks[-1])
        if forced:
            self._forced(step, tokens, forced)
        rejected = self._commit(tokens, sampled, outputs, *checks)
        if self._penalties in rules:
            self._penalties.count(tokens, rejected, rules[self._penalties])
        if scorer:
            logits = scorer.rows_of(logits) if raw is None else raw
            scorer.score(backend, logits, tokens, outputs, normalize=not settings.report_logits)

        read = outputs.download()
        return StepResult(
            batch=batch,
            starts=sampled.starts.tolist(),
            rejected=rejected,
            rejected_copy=None if rejected is None else lambda: read("rejected"),
            sampled=lambda: read("tokens").tolist(),
            peaks=lambda: read("peaks").view(torch.float32).tolist(),
            nans=(lambda: read("nans")) if settings.count_nans else None,
            failed=self._failures_in(batch),
            logprobs=PendingScores(read) if scorer else None,
            logprob_starts=logprob_starts,
            prompts=prompts,
        )

    def _stage_grammar(self, step: Step, grammar: Grammar | None, inputs: Inputs) -> list[Tensor]:
        """Stages the operands of `Backend.mask_logits`, if any row has a grammar."""
        if grammar is None or not grammar.request_ids:
            return []
        indices, bitmask = grammar_masks(grammar, step.sampled)
        step.has_grammar[indices] = True
        if (missing := -(-self._vocab_size // 8) - bitmask.shape[1]) > 0:
            bitmask = np.pad(bitmask, ((0, 0), (0, missing)), constant_values=0xFF)
        return inputs.stage(indices, bitmask) if len(indices) else []

    def _stage_rules(self, step: Step, inputs: Inputs) -> dict[Rule[Any], list[Tensor]]:
        """Stages the operands of each rule that has work in this step."""
        staged = {}
        for rule in self._rules:
            if rule.settings:
                indices, settings = step.sampled.of_rows(rule.settings)
                if settings and (arrays := rule.operands(step, indices, settings)):
                    staged[rule] = inputs.stage(*arrays)
        return staged

    def _stage_scorer(self, sampled: SampledPositions, inputs: Inputs) -> tuple[SampledScorer | None, list[int]]:
        """Returns a scorer if any sampled request wants logprobs, and each request's first row in them."""
        if self._scored:
            indices, options = sampled.of_rows(self._scored)
            if options:
                starts = indices.searchsorted(sampled.starts).tolist()
                return SampledScorer(indices, options, sampled.size, self._vocab_size, inputs), starts
        return None, []

    def _outputs(self, sampled: SampledPositions, scorer: SampledScorer | None, *, changed: bool) -> Outputs:
        shapes = {"tokens": (sampled.size,), "peaks": (1 + changed, sampled.size)}
        if sampled.most_drafts:
            shapes["rejected"] = sampled.counts.shape
        if self._settings.count_nans:
            shapes["nans"] = (sampled.size,)
        if scorer:
            shapes |= {"ids": scorer.shape, "values": scorer.shape, "ranks": scorer.shape[:1]}
        return Outputs(self._backend, **shapes)

    def _logits_at(self, output: ModelOutput, indices: Tensor | None = None) -> Tensor:
        """[L, vocabulary] The logits of the tokens at `indices`, computed here unless the pass has done so."""
        rows = output.hidden if output.logits is None else output.logits
        if indices is not None:
            rows = rows.index_select(0, indices)
        return self._logits(rows) if output.logits is None else rows

    def _commit(
        self, tokens: Tensor, sampled: SampledPositions, outputs: Outputs, checks: Tensor | None = None
    ) -> Tensor | None:
        """Writes the tokens to the token table and to `outputs`. If there are drafts, returns how many are rejected."""
        if checks is None:
            self._state.write(sampled.cells, outputs["tokens"].copy_(tokens))
            return None
        table, rejected = self._state.tokens.cells, outputs["rejected"]
        self._backend.verify_drafts(tokens, table, sampled.cells, checks, outputs["tokens"], rejected)
        return rejected

    def _failures_in(self, batch: Batch) -> dict[int, Failure]:
        """Returns the failures that are known already, by the request's index in the batch."""
        rows = batch.rows.tolist() if self._failed else []
        return {index: self._failed[row] for index, row in enumerate(rows) if row in self._failed}

    def _score_prompts(self, batch: Batch, hidden: Tensor) -> dict[str, Download[tuple[Scores | None, Tensor | None]]]:
        """Scores this step's prompt tokens, and starts a download for each prompt that is now complete."""
        finished, starts = {}, starts_of(batch.query_lens)
        for index, row in enumerate(batch.rows.tolist()):
            position = int(batch.positions_bound[index])
            if (prompt := self._prompts.get(row)) is None or position >= self._special[row].prompt_len:
                continue
            with self._failing_only([row]):
                prompt.add(hidden[starts[index] : starts[index + 1]], position)
                if batch.samples[index]:
                    finished[batch.request_ids[index]] = Download((prompt.top(), prompt.chosen()), self._backend)
        return finished
