"""The sampler's operations, over a vocabulary as large as a served model's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runner_core.conformance.bench import Bench
from runner_core.conformance.operations import Check
from runner_strategies import HostChoice, Lengths, TokenPenalties

VOCABULARY = 32_003  # fills no tile evenly
DRAWS = 400


def host_choice(bench: Bench, temperature: list[float], vocabulary: int, **limits: Sequence[float]) -> HostChoice:
    """A choice for each temperature. `limits` has the `top_k`, `top_p` and `min_p` that differ from keeping all."""
    rows = len(temperature)
    top_k = np.array(limits.get("top_k", [vocabulary] * rows), dtype=np.int64)
    top_p = np.array(limits.get("top_p", [1] * rows), dtype=np.float32)
    min_p = np.array(limits.get("min_p", [0] * rows), dtype=np.float32)
    positions = np.arange(rows) + 5
    on_device = Lengths(bench.backend.upload(positions), positions)
    return HostChoice(np.array(temperature, dtype=np.float32), top_k, top_p, min_p, (positions - 8) * 7**15, on_device)


def _truncation(bench: Bench) -> list[Tensor]:
    """A kernel may have noise of its own. So this compares what is kept, and requires the draw to be among that."""
    top_k, top_p, min_p = [VOCABULARY, 20, VOCABULARY, VOCABULARY, 50], [1, 1, 0.8, 1, 0.5], [0, 0, 0, 0.1, 0]
    choice = host_choice(bench, [0, 0.7, 0.5, 1, 1.3], VOCABULARY, top_k=top_k, top_p=top_p, min_p=min_p)
    logits = bench.scores(5, VOCABULARY, scale=4)
    again = bench.backend.sample_logits(logits.clone(), choice)[0].cpu()
    tokens, kept = (tensor.cpu() for tensor in bench.backend.sample_logits(logits, choice))
    is_kept, is_greedy = kept.isfinite(), tokens[:1] == kept[0].argmax()
    return [flags.float() for flags in (is_kept, is_kept.gather(1, tokens[:, None].long()), is_greedy, tokens == again)]


def _draws(bench: Bench) -> list[Tensor]:
    """Whether each of four tokens is drawn about as often as it should be: within five standard deviations."""
    shares, logits = torch.tensor([0.5, 0.3, 0.15, 0.05]), torch.full((DRAWS, 64), -100.0)
    logits[:, ::16] = shares.log() * 2
    tokens, _ = bench.backend.sample_logits(bench.on_device(logits), host_choice(bench, [2.0] * DRAWS, 64))
    counts = tokens.cpu().bincount(minlength=64)[::16]
    return [((counts - DRAWS * shares).abs() < 5 * (DRAWS * shares * (1 - shares)).sqrt()).float()]


def _masks_and_penalties(bench: Bench) -> list[Tensor]:
    logits, indices = bench.scores(4, VOCABULARY), bench.on_device(torch.tensor([1, 3]))
    penalties = TokenPenalties(
        indices=indices,
        counts=bench.scores(3, VOCABULARY).round().clamp(min=0),
        rows=torch.tensor([2, 0]),
        factors=torch.tensor([[2.0, 1.0], [0.5, 1.0], [0.5, -1.0], [1.0, 0.75]]),
        repetition=True,
        drafts=torch.tensor([[7, 7], [VOCABULARY - 1, 0]], dtype=torch.int32),
        draft_counts=torch.tensor([[1.0, 1.0], [1.0, 0.0]]),
    )
    bench.backend.penalize_logits(logits, bench.on_device(penalties))
    bitmask = (torch.arange(2 * (VOCABULARY // 32 + 1) * 4) * 37 % 256).to(torch.uint8).view(2, -1)
    bench.backend.mask_logits(masked := logits.clone(), indices, bench.on_device(bitmask))
    return [logits, masked.clamp(min=-10)]


def _logprobs(bench: Bench) -> list[Tensor]:
    logits = bench.scores(3, VOCABULARY, scale=3)
    results: list[Tensor] = []
    ids = logits.cpu().topk(9).indices.flip(1)[:, ::2].contiguous()
    for normalize in (False, True):
        values, ranks = bench.on_device((torch.empty(ids.shape), torch.empty(3, dtype=torch.int32)))
        bench.backend.score_logits(logits, bench.on_device(ids), values, ranks, normalize)
        results += values, ranks.float()
    return results


def _verification(bench: Bench) -> list[Tensor]:
    """One request has both of its drafts right, one has only the first, and one has no draft."""
    sampled, cells = torch.tensor([1, 2, 3, 4, 5, 6, 7]), torch.tensor([0, 1, 2, 4, 5, 6, 8])
    table = torch.tensor([1, 2, 0, 0, 4, 9, 0, 0, 0], dtype=torch.int32)
    checks = torch.tensor([[[0, 1], [3, 4], [0, 0]], [[2, 1], [2, 1], [0, 0]]], dtype=torch.int32)
    tokens, rejected = torch.empty(7, dtype=torch.int32), torch.empty(3, dtype=torch.int32)
    sampled, table, cells, checks, tokens, rejected = bench.on_device((sampled, table, cells, checks, tokens, rejected))
    bench.backend.verify_drafts(sampled, table, cells, checks, tokens, rejected)
    return [table.float(), tokens.float(), rejected.float()]


SAMPLER: dict[str, Check] = {
    "top-k, top-p and min-p for a batch": _truncation,
    "the frequencies of draws": _draws,
    "grammars' masks, and penalties": _masks_and_penalties,
    "logprobs and ranks": _logprobs,
    "verifying drafts": _verification,
}
