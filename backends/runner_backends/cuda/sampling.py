"""The sampler's kernels on an NVIDIA GPU. None sorts, and none makes a temporary of the size of the logits."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from runner_backends import AcceleratorBackend
from runner_backends.cuda import sampling_kernels as kernels
from runner_strategies import Backend, Choice, HostChoice, TokenPenalties, kernel

WHOLE_ROW = {"BLOCK": 8192, "num_warps": 16}  # for a program that walks a row alone
ONE_BLOCK = {"BLOCK": 2048, "num_warps": 4}  # for a program that takes one block of a row
SMALL = {"BLOCK": 128, "num_warps": 4}

_compiled: set[object] = set()  # the kernels of which both variants exist


def _is_wide(matrix: Tensor) -> bool:
    """Whether each float32 row starts and ends on a multiple of 16 bytes."""
    return not (matrix.data_ptr() % 16 or matrix.stride(0) % 4 or matrix.shape[1] % 4)


def _over_logits(function: Any, grid: tuple[int, ...], tuning: dict[str, int], logits: Tensor, *operands: Any) -> None:
    """Launches a kernel that has a WIDE variant. The first launch compiles the other one too, on an empty grid."""
    operands, wide = (logits, logits.stride(0), logits.shape[1], *operands), _is_wide(logits)
    if function not in _compiled:
        function[(0,)](*operands, WIDE=not wide, **tuning)
        _compiled.add(function)
    function[grid](*operands, WIDE=wide, **tuning)


def _blocks(logits: Tensor) -> int:
    return int(cdiv(logits.shape[1], ONE_BLOCK["BLOCK"]))


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _truncate(logits: Tensor, choice: Choice) -> None:
    parameters = _dense(choice.temperature, choice.top_k, choice.top_p, choice.min_p)
    _over_logits(kernels.truncate, (len(logits),), WHOLE_ROW, logits, *parameters)


def _pick(out: Tensor, logits: Tensor, choice: Choice | None) -> None:
    if choice is None:
        torch.argmax(logits, 1, out=out)
        return
    grid = len(logits), _blocks(logits)
    scores, winners = logits.new_empty(grid), logits.new_empty(grid, dtype=torch.int32)
    parameters = _dense(choice.temperature, choice.seeds, choice.positions)
    _over_logits(kernels.draw_in_blocks, grid, ONE_BLOCK, logits, scores, winners, *parameters)
    kernels.join_draws[grid[:1]](out, scores, winners, grid[1], **SMALL)


def _mask(logits: Tensor, indices: Tensor, bitmask: Tensor) -> None:
    operands = logits, logits.stride(0), logits.shape[1], *_dense(indices), bitmask, bitmask.stride(0)
    kernels.mask[len(indices), _blocks(logits)](*operands, **ONE_BLOCK)


def _penalize(logits: Tensor, given: TokenPenalties) -> None:
    operands = _dense(given.indices, given.counts, given.rows, given.factors, given.drafts, given.draft_counts)
    grid = len(given.indices), _blocks(logits)
    _over_logits(kernels.penalize, grid, ONE_BLOCK, logits, *operands, given.drafts.shape[1])


def _verify(sampled: Tensor, table: Tensor, cells: Tensor, checks: Tensor, tokens: Tensor, rejected: Tensor) -> None:
    operands = *_dense(sampled, table, cells, checks), tokens, rejected
    kernels.verify[(1,)](*operands, len(sampled), *checks.shape[1:], **SMALL)


def _score(logits: Tensor, ids: Tensor, values: Tensor, ranks: Tensor, normalize: bool) -> None:
    operands = *_dense(ids), values, ranks, ids.shape[1], int(normalize)
    _over_logits(kernels.score, (len(logits),), WHOLE_ROW, logits, *operands)


class CudaSampling(AcceleratorBackend):
    """The part of the cuda backend that turns logits into tokens."""

    def sampling_bytes(self, rows: int, vocab_size: int) -> int:
        """A byte for each logit covers two bitmasks, the draws of the blocks and the workspace of `topk`."""
        return rows * vocab_size

    @kernel(Backend.truncate)
    def _truncate(self, logits: Tensor, choice: Choice) -> None:
        self.launch(_truncate, logits, choice)

    @kernel(Backend.pick)
    def _pick(self, logits: Tensor, choice: Choice | None = None) -> Tensor:
        out = self.empty(len(logits), dtype=torch.int64)
        self.launch(_pick, out, logits, choice)
        return out

    @kernel(Backend.sample_logits)
    def _sample_logits(self, logits: Tensor, choice: HostChoice) -> tuple[Tensor, Tensor]:
        """The kernel that truncates skips what a row does not ask for, so every batch takes the same launches."""
        arrays = choice.temperature, choice.top_k, choice.top_p, choice.min_p, choice.seeds
        temperature, top_k, top_p, min_p, seeds = self.upload_all(*arrays)
        uploaded = Choice(temperature, top_k, top_p, min_p, seeds, choice.positions.device)
        self.truncate(logits, uploaded)
        return self.pick(logits, uploaded), logits

    @kernel(Backend.mask_logits)
    def _mask_logits(self, logits: Tensor, indices: Tensor, bitmask: Tensor) -> None:
        self.launch(_mask, logits, indices, bitmask)

    @kernel(Backend.penalize_logits)
    def _penalize_logits(self, logits: Tensor, penalties: TokenPenalties) -> None:
        self.launch(_penalize, logits, penalties)

    @kernel(Backend.verify_drafts)
    def _verify_drafts(
        self, sampled: Tensor, table: Tensor, cells: Tensor, checks: Tensor, tokens: Tensor, rejected: Tensor
    ) -> None:
        self.launch(_verify, sampled, table, cells, checks, tokens, rejected)

    @kernel(Backend.score_logits)
    def _score_logits(self, logits: Tensor, ids: Tensor, values: Tensor, ranks: Tensor, normalize: bool) -> None:
        self.launch(_score, logits, ids, values, ranks, normalize)
