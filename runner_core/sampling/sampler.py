"""Sampling and draft verification.

The noise at a position depends only on the seed, the position and the token. So a draft is simply
accepted when it equals the token sampled in its place, and drafts never change the output.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from attrs import evolve, frozen
from torch import Tensor

from runner_core.sampling.choices import GraphDraw, SamplingTable
from runner_core.sampling.failures import Failure
from runner_core.sampling.logprobs import PromptScorer, Scores, score
from runner_core.sampling.options import SamplerSettings, SamplingOptions
from runner_core.sampling.positions import SampledPositions
from runner_core.sampling.result import Download, StepResult
from runner_core.sampling.rules import FORBIDDEN, Penalties, RequestLogits, Rule, forbidden_by, has_penalties, rules_for
from runner_core.schedule import Grammar, NewRequest
from runner_core.state import RequestState
from runner_strategies import Batch, Ints, ModelOutput, Refusal, starts_of


@frozen(eq=False)
class Extras:
    """The state of a request that has rules, logprobs or forced tokens. Most requests have none."""

    request: NewRequest
    rules: list[Rule]
    penalties: Penalties | None
    prompt: PromptScorer | None


class Sampler:
    """Turns a pass's output into tokens, verifies drafts, and writes the tokens to the request state.

    There are two paths. If every request wants one token and has no `Extras` or grammar, the decode graph samples the
    tokens itself. Otherwise `_sample` does the work after the pass.
    """

    def __init__(
        self, state: RequestState, logits: Callable[[Tensor], Tensor], vocab_size: int, settings: SamplerSettings
    ) -> None:
        self._state = state
        self._backend = state.backend
        self._logits = logits
        self._vocab_size = vocab_size
        self._settings = settings
        self._masked = torch.tensor(settings.masked_ids, dtype=torch.int64, device=state.backend.device)
        self._extras: dict[int, Extras] = {}  # by row
        self._failed: dict[int, Failure] = {}  # by row: reported in place of the request's next token
        self.choices = SamplingTable(state.backend, len(state.tokens), vocab_size, settings.seed)
        in_graphs = state.backend.shares_host_memory and not settings.masked_ids and not settings.count_nans
        self._graph_draw = GraphDraw(state.backend, self.choices, len(state.tokens)) if in_graphs else None
        # Set when the coming pass will sample: the token table's cells for its tokens, and `StepResult.starts`.
        self._armed: tuple[Ints, Ints] | None = None
        self._had_grammar = False

    @contextmanager
    def _failing_only(self, row: int) -> Iterator[None]:
        """Turns an error inside the block into a failure of this row's request, so that the batch goes on."""
        try:
            yield
        except Refusal as refusal:
            self._failed.setdefault(row, Failure(str(refusal), by_options=True))
        except Exception as error:
            self._failed.setdefault(row, Failure(f"its sampling options led to {type(error).__name__}: {error}"))

    def add(self, row: int, request: NewRequest) -> None:
        """Sets up a new request. One with invalid options samples greedily, and is reported as failed."""
        with self._failing_only(row):
            request.sampling.check_numbers()
            request.sampling.check_ids(self._vocab_size)
            self._add(row, request)
        if row in self._failed:
            self.choices.set(row, SamplingOptions())

    def _add(self, row: int, request: NewRequest) -> None:
        options, device = request.sampling, self._backend.device
        self.choices.set(row, options)
        penalties = Penalties(request, self._vocab_size, device) if has_penalties(options) else None
        rules = rules_for(request, penalties, self._settings.thinking, self._vocab_size, device)
        prompt = None
        if PromptScorer.wanted_by(request):
            prompt = PromptScorer(request, self._logits, self._vocab_size, normalize=not self._settings.report_logits)
        if rules or prompt or options.forced_ids or options.logprobs is not None or options.logprob_ids:
            self._extras[row] = Extras(request, rules, penalties, prompt)

    def remove(self, row: int) -> None:
        self._extras.pop(row, None)
        self._failed.pop(row, None)

    def rewind(self, row: int, position: int) -> None:
        """Forgets the prompt logprobs and penalty counts that came from computing `position` and beyond."""
        if (extras := self._extras.get(row)) is None:
            return
        if extras.prompt:
            extras.prompt.rewind(position)
        if extras.penalties:
            known = max(position + 1, len(extras.request.tokens))
            extras.penalties.recount(self._state.tokens[row, extras.request.prompt_len : known])

    def draw(self, logits: Tensor) -> Tensor | None:
        """Samples inside a decode graph, which records this call. Returns None where that is not possible."""
        return None if self._graph_draw is None else self._graph_draw(logits)

    def prepare(self, batch: Batch) -> None:
        """Decides, before the pass, whether the decode graph will sample, and gives it the parameters if so."""
        self._armed = None
        if self._graph_draw is None:
            return
        rows, positions = batch.rows, batch.positions_bound + 1
        # A step's grammar arrives only after its pass, so assume that there is one if the last step had one.
        needs_sampler = self._had_grammar or self._failed or not self._extras.keys().isdisjoint(rows.tolist())
        if batch.exact and not needs_sampler and np.count_nonzero((batch.query_lens == 1) & batch.samples) == len(rows):
            self._graph_draw.arm(rows, positions)
            self._armed = self._state.tokens.cells_of(rows, positions), np.arange(len(rows) + 1)
        else:
            self._graph_draw.disarm()

    def sample(self, batch: Batch, output: ModelOutput, grammar: Grammar | None) -> StepResult:
        """Returns the step's result. It takes the graph's tokens if they are usable, and otherwise samples now."""
        self._had_grammar = grammar is not None
        if self._graph_draw and self._armed is not None and output.tokens is not None:
            if grammar is None:
                cells, starts = self._armed
                drawn = output.tokens.tolist()
                peaks = [self._graph_draw.peaks[: len(drawn)].tolist()]
                self._state.write_on_host(cells, drawn)
                return StepResult(batch=batch, starts=starts, sampled=lambda: drawn, peaks=lambda: peaks)
            # An unforeseen grammar has begun. The graph's draw has masked its logits, so compute them again.
            output = evolve(output, logits=None)
        return self._sample(batch, output, grammar)

    def _sample(self, batch: Batch, output: ModelOutput, grammar: Grammar | None) -> StepResult:
        """The general path. `index` counts requests in the batch, while `row` is a row of the request state."""
        sampled = SampledPositions(batch, self._state)
        rows = batch.rows.tolist() if self._extras or self._failed else []
        extras = {index: self._extras[row] for index, row in enumerate(rows) if row in self._extras}
        prompts = self._score_prompts(batch, output.hidden, extras)
        extras = {index: value for index, value in extras.items() if sampled.counts[index]}

        logits = self._logits_at(sampled, output)
        if self._settings.masked_ids:
            logits.index_fill_(1, self._masked, FORBIDDEN)
        constrained = set(grammar.request_ids if grammar else ())
        changed = bool(constrained) or any(extra.rules for extra in extras.values())
        # The largest logit before and after the rules shows whether the model or the options broke a row.
        peaks = logits.new_empty(1 + changed, sampled.size)
        self._backend.peaks(logits, peaks[0])
        nans = self._backend.download(logits.isnan().count_nonzero(1)) if self._settings.count_nans else None
        self._apply_grammar(logits, batch, sampled, grammar)
        reported = self._logits_to_report(logits, sampled, extras)
        for index, extra in extras.items():
            with self._failing_only(rows[index]):
                self._apply_rules(logits, batch, sampled, index, extra, batch.request_ids[index] in constrained)
        if changed:
            self._backend.peaks(logits, peaks[1])
        tokens = self._pick(logits, sampled, extras)
        rejected = self._verify(tokens, batch, sampled) if np.count_nonzero(batch.draft_lens) else None
        self._commit(tokens, rejected, sampled, extras)

        logprobs, logprob_starts = self._score(reported, tokens, rows, sampled, extras)
        downloaded, downloaded_peaks = self._backend.download(tokens), self._backend.download(peaks)
        return StepResult(
            batch=batch,
            starts=sampled.starts,
            rejected=rejected,
            sampled=lambda: downloaded().tolist(),
            peaks=lambda: downloaded_peaks().tolist(),
            nans=nans,
            failed={index: self._failed[row] for index, row in enumerate(rows) if row in self._failed},
            rejected_copy=None if rejected is None else self._backend.download(rejected),
            logprobs=logprobs,
            logprob_starts=logprob_starts,
            prompts=prompts,
        )

    def _logits_at(self, sampled: SampledPositions, output: ModelOutput) -> Tensor:
        """[L, vocabulary] The logits at the sampled positions, computed here unless the pass has done so."""
        rows = output.hidden if output.logits is None else output.logits
        if not sampled.size:
            return rows.new_empty((0, self._vocab_size), dtype=torch.float32)
        if sampled.size < rows.shape[0]:
            rows = rows[self._backend.upload(sampled.logits_indices())]
        return self._logits(rows) if output.logits is None else rows

    def _apply_grammar(self, logits: Tensor, batch: Batch, sampled: SampledPositions, grammar: Grammar | None) -> None:
        if grammar is None or not grammar.request_ids:
            return
        indices = {request_id: index for index, request_id in enumerate(batch.request_ids)}
        masks = np.split(grammar.bitmask, len(grammar.request_ids))
        for request_id, mask in zip(grammar.request_ids, masks, strict=True):
            rows = logits[sampled.slice_of(indices[request_id])]
            rows.masked_fill_(self._backend.upload(forbidden_by(mask[: len(rows)], rows.shape[1])), FORBIDDEN)

    def _logits_to_report(
        self, logits: Tensor, sampled: SampledPositions, extras: dict[int, Extras]
    ) -> dict[int, Tensor]:
        """Returns the logits of each request that wants logprobs.

        Processed logprobs use views, which show later changes. Raw logprobs use copies, taken before the rules run.
        """
        views = {
            index: logits[sampled.slice_of(index)]
            for index, extra in extras.items()
            if extra.request.sampling.logprobs is not None or extra.request.sampling.logprob_ids
        }
        return views if self._settings.report_processed else {index: view.clone() for index, view in views.items()}

    def _apply_rules(
        self, logits: Tensor, batch: Batch, sampled: SampledPositions, index: int, extra: Extras, has_grammar: bool
    ) -> None:
        known = self._state.tokens[batch.rows[index], : batch.positions_bound[index] + batch.query_lens[index]]
        view = RequestLogits(
            logits[sampled.slice_of(index)], sampled.positions[sampled.slice_of(index)], known, has_grammar
        )
        for rule in extra.rules:
            rule(view)

    def _pick(self, logits: Tensor, sampled: SampledPositions, extras: dict[int, Extras]) -> Tensor:
        """[L] Samples a token at each position, and then overwrites those of requests with forced output."""
        tokens = self.choices.choose(sampled.rows, logits, sampled.positions)
        for index, extra in extras.items():
            if forced := extra.request.sampling.forced_ids:
                rows = sampled.slice_of(index)
                output_index = (sampled.positions[rows] - extra.request.prompt_len).clamp(max=len(forced) - 1)
                tokens[rows] = self._backend.upload(np.array(forced))[output_index]
        return tokens

    def _verify(self, tokens: Tensor, batch: Batch, sampled: SampledPositions) -> Tensor:
        """[R] Counts rejected drafts: a request's first that differs from the sampled token, and all after it."""
        matches = self._state.read(sampled.cells) == tokens
        columns = np.arange(batch.draft_lens.max())
        is_draft = columns < batch.draft_lens[:, None]
        where = self._backend.upload(np.where(is_draft, sampled.starts[:-1, None] + columns, 0))
        accepted = (matches[where] & self._backend.upload(is_draft)).cumprod(1).sum(1)
        return self._backend.upload(batch.draft_lens) - accepted

    def _commit(
        self, tokens: Tensor, rejected: Tensor | None, sampled: SampledPositions, extras: dict[int, Extras]
    ) -> None:
        """Writes the sampled tokens over the drafts in the token table, and updates the penalties' counts."""
        self._state.write(sampled.cells, tokens)
        for index, extra in extras.items():
            if extra.penalties:
                request_tokens = tokens[sampled.slice_of(index)]
                kept = len(request_tokens) if rejected is None else len(request_tokens) - rejected[index]
                extra.penalties.count(
                    request_tokens, torch.arange(len(request_tokens), device=request_tokens.device) < kept
                )

    def _score(
        self,
        reported: dict[int, Tensor],
        tokens: Tensor,
        rows: list[int],
        sampled: SampledPositions,
        extras: dict[int, Extras],
    ) -> tuple[Download[Scores] | None, list[int]]:
        """Starts the download of the sampled tokens' logprobs. Also returns each request's first row in them."""
        if not reported:
            return None, []
        parts, counts = [], np.zeros_like(sampled.counts)
        for index, logits in reported.items():
            options = extras[index].request.sampling
            others = options.logprob_ids or options.logprobs or 0
            with self._failing_only(rows[index]):
                request_tokens = tokens[sampled.slice_of(index)]
                parts.append(score(logits, request_tokens, others, normalize=not self._settings.report_logits))
                counts[index] = len(logits)
        return Download(Scores.join(parts), self._backend) if parts else None, starts_of(counts).tolist()

    def _score_prompts(
        self, batch: Batch, hidden: Tensor, extras: dict[int, Extras]
    ) -> dict[str, Download[tuple[Scores | None, Tensor | None]]]:
        """Scores this step's prompt tokens, and starts a download for each prompt that is now complete."""
        finished = {}
        for index, extra in extras.items():
            position = int(batch.positions_bound[index])
            if extra.prompt is None or position >= extra.request.prompt_len:
                continue
            first = int(batch.query_lens[:index].sum())
            with self._failing_only(int(batch.rows[index])):
                extra.prompt.add(hidden[first : first + batch.query_lens[index]], position)
                if batch.samples[index]:
                    scores = extra.prompt.top(), extra.prompt.chosen()
                    finished[batch.request_ids[index]] = Download(scores, self._backend)
        return finished
