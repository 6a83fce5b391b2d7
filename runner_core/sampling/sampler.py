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

from runner_core.sampling.choices import Choices, GraphDraw
from runner_core.sampling.failures import Failure
from runner_core.sampling.logprobs import PromptScorer, Scores, score
from runner_core.sampling.options import SamplerSettings, SamplingOptions
from runner_core.sampling.places import Places
from runner_core.sampling.result import Download, StepResult
from runner_core.sampling.rules import FORBIDDEN, Penalties, Rule, Site, forbidden_by, has_penalties, rules_for
from runner_core.schedule import Grammar, NewRequest
from runner_core.state import RequestState
from runner_strategies import Batch, Ints, ModelOutput, Refusal, starts_of


@frozen(eq=False)
class Extras:
    """What only some requests ask for."""

    request: NewRequest
    rules: list[Rule]
    penalties: Penalties | None
    prompt: PromptScorer | None


class Sampler:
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
        self.choices = Choices(state.backend, len(state.tokens), vocab_size, settings.seed)
        in_graphs = state.backend.shares_host_memory and not settings.masked_ids and not settings.count_nans
        self._graph_draw = GraphDraw(state.backend, self.choices, len(state.tokens)) if in_graphs else None
        self._armed: tuple[Ints, Ints] | None = None  # the cells of the tokens that the pass will draw, and `starts`
        self._had_grammar = False

    @contextmanager
    def _charged_to(self, row: int) -> Iterator[None]:
        """Whatever goes wrong in one request's own work fails that request alone."""
        try:
            yield
        except Refusal as refusal:
            self._failed.setdefault(row, Failure(str(refusal), by_options=True))
        except Exception as error:
            self._failed.setdefault(row, Failure(f"its sampling options led to {type(error).__name__}: {error}"))

    def add(self, row: int, request: NewRequest) -> None:
        with self._charged_to(row):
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
        if (extras := self._extras.get(row)) is None:
            return
        if extras.prompt:
            extras.prompt.rewind(position)
        if extras.penalties:
            known = max(position + 1, len(extras.request.tokens))
            extras.penalties.recount(self._state.tokens[row, extras.request.prompt_len : known])

    def draw(self, logits: Tensor) -> Tensor | None:
        """Recorded at the end of a decode graph."""
        return None if self._graph_draw is None else self._graph_draw(logits)

    def prepare(self, batch: Batch) -> None:
        """Before the pass, which draws the tokens itself if each request wants one, and nothing more."""
        self._armed = None
        if self._graph_draw is None:
            return
        rows, positions = batch.rows, batch.positions_bound + 1
        special = self._had_grammar or self._failed or not self._extras.keys().isdisjoint(rows.tolist())
        if batch.exact and not special and np.count_nonzero((batch.query_lens == 1) & batch.samples) == len(rows):
            self._graph_draw.arm(rows, positions)
            self._armed = self._state.tokens.cells_of(rows, positions), np.arange(len(rows) + 1)
        else:
            self._graph_draw.disarm()

    def sample(self, batch: Batch, output: ModelOutput, grammar: Grammar | None) -> StepResult:
        self._had_grammar = grammar is not None
        if self._graph_draw and self._armed is not None and output.tokens is not None:
            if grammar is None:
                (cells, starts), drawn = self._armed, output.tokens.tolist()
                peaks = [self._graph_draw.peaks[: len(drawn)].tolist()]
                self._state.write_on_host(cells, drawn)
                return StepResult(batch=batch, starts=starts, sampled=lambda: drawn, peaks=lambda: peaks)
            output = evolve(output, logits=None)  # a grammar has just begun, and the draw has truncated them
        return self._sample(batch, output, grammar)

    def _sample(self, batch: Batch, output: ModelOutput, grammar: Grammar | None) -> StepResult:
        places = Places(batch, self._state)
        rows = batch.rows.tolist() if self._extras or self._failed else []
        extras = {index: self._extras[row] for index, row in enumerate(rows) if row in self._extras}
        prompts = self._score_prompts(batch, output.hidden, extras)
        extras = {index: value for index, value in extras.items() if places.counts[index]}

        logits = self._logits_at(places, output)
        if self._settings.masked_ids:
            logits.index_fill_(1, self._masked, FORBIDDEN)
        constrained = set(grammar.request_ids if grammar else ())
        changed = bool(constrained) or any(extra.rules for extra in extras.values())
        peaks = logits.new_empty(1 + changed, places.size)
        self._backend.peaks(logits, peaks[0])
        nans = self._backend.download(logits.isnan().count_nonzero(1)) if self._settings.count_nans else None
        self._apply_grammar(logits, batch, places, grammar)
        reported = self._to_report(logits, places, extras)
        for index, extra in extras.items():
            with self._charged_to(rows[index]):
                self._apply_rules(logits, batch, places, index, extra, batch.request_ids[index] in constrained)
        if changed:
            self._backend.peaks(logits, peaks[1])
        tokens = self._pick(logits, places, extras)
        rejected = self._verify(tokens, batch, places) if np.count_nonzero(batch.draft_lens) else None
        self._commit(tokens, rejected, places, extras)

        logprobs, logprob_starts = self._score(reported, tokens, rows, places, extras)
        downloaded, downloaded_peaks = self._backend.download(tokens), self._backend.download(peaks)
        return StepResult(
            batch=batch,
            starts=places.starts,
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

    def _logits_at(self, places: Places, output: ModelOutput) -> Tensor:
        rows = output.hidden if output.logits is None else output.logits
        if not places.size:
            return rows.new_empty((0, self._vocab_size), dtype=torch.float32)
        if places.size < rows.shape[0]:
            rows = rows[self._backend.upload(places.token_indices())]
        return self._logits(rows) if output.logits is None else rows

    def _apply_grammar(self, logits: Tensor, batch: Batch, places: Places, grammar: Grammar | None) -> None:
        if grammar is None or not grammar.request_ids:
            return
        indices = {request_id: index for index, request_id in enumerate(batch.request_ids)}
        masks = np.split(grammar.bitmask, len(grammar.request_ids))
        for request_id, mask in zip(grammar.request_ids, masks, strict=True):
            rows = logits[places.of(indices[request_id])]
            rows.masked_fill_(self._backend.upload(forbidden_by(mask[: len(rows)], rows.shape[1])), FORBIDDEN)

    def _to_report(self, logits: Tensor, places: Places, extras: dict[int, Extras]) -> dict[int, Tensor]:
        """Views, which follow what is done to the logits, or copies, which do not."""
        views = {
            index: logits[places.of(index)]
            for index, extra in extras.items()
            if extra.request.sampling.logprobs is not None or extra.request.sampling.logprob_ids
        }
        return views if self._settings.report_processed else {index: view.clone() for index, view in views.items()}

    def _apply_rules(
        self, logits: Tensor, batch: Batch, places: Places, index: int, extra: Extras, has_grammar: bool
    ) -> None:
        known = self._state.tokens[batch.rows[index], : batch.positions_bound[index] + batch.query_lens[index]]
        site = Site(logits[places.of(index)], places.positions[places.of(index)], known, has_grammar)
        for rule in extra.rules:
            rule(site)

    def _pick(self, logits: Tensor, places: Places, extras: dict[int, Extras]) -> Tensor:
        tokens = self.choices.choose(places.rows, logits, places.positions)
        for index, extra in extras.items():
            if script := extra.request.sampling.forced_ids:
                step = (places.positions[places.of(index)] - extra.request.prompt_len).clamp(max=len(script) - 1)
                tokens[places.of(index)] = self._backend.upload(np.array(script))[step]
        return tokens

    def _verify(self, tokens: Tensor, batch: Batch, places: Places) -> Tensor:
        """[R] how many of each request's drafts follow the first one that differs from the sampled token."""
        agrees = self._state.read(places.cells) == tokens
        columns = np.arange(batch.draft_lens.max())
        is_draft = columns < batch.draft_lens[:, None]
        where = self._backend.upload(np.where(is_draft, places.starts[:-1, None] + columns, 0))
        accepted = (agrees[where] & self._backend.upload(is_draft)).cumprod(1).sum(1)
        return self._backend.upload(batch.draft_lens) - accepted

    def _commit(self, tokens: Tensor, rejected: Tensor | None, places: Places, extras: dict[int, Extras]) -> None:
        self._state.write(places.cells, tokens)
        for index, extra in extras.items():
            if extra.penalties:
                own = tokens[places.of(index)]
                kept = len(own) if rejected is None else len(own) - rejected[index]
                extra.penalties.count(own, torch.arange(len(own), device=own.device) < kept)

    def _score(
        self, reported: dict[int, Tensor], tokens: Tensor, rows: list[int], places: Places, extras: dict[int, Extras]
    ) -> tuple[Download[Scores] | None, list[int]]:
        if not reported:
            return None, []
        parts, counts = [], np.zeros_like(places.counts)
        for index, logits in reported.items():
            options = extras[index].request.sampling
            others = options.logprob_ids or options.logprobs or 0
            with self._charged_to(rows[index]):
                own = tokens[places.of(index)]
                parts.append(score(logits, own, others, normalize=not self._settings.report_logits))
                counts[index] = len(logits)
        return Download(Scores.join(parts), self._backend) if parts else None, starts_of(counts).tolist()

    def _score_prompts(
        self, batch: Batch, hidden: Tensor, extras: dict[int, Extras]
    ) -> dict[str, Download[tuple[Scores | None, Tensor | None]]]:
        finished = {}
        for index, extra in extras.items():
            position = int(batch.positions_bound[index])
            if extra.prompt is None or position >= extra.request.prompt_len:
                continue
            first = int(batch.query_lens[:index].sum())
            with self._charged_to(int(batch.rows[index])):
                extra.prompt.add(hidden[first : first + batch.query_lens[index]], position)
                if batch.samples[index]:
                    scores = extra.prompt.top(), extra.prompt.chosen()
                    finished[batch.request_ids[index]] = Download(scores, self._backend)
        return finished
