"""Runs vLLM's custom logits processors, and fails only the request for which one raises."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, build_custom_logits_processors

from runner_plugins.logits_processors import LogitsProcessors
from runner_strategies import Backend, Ints, SampledRows, WorkerExtension


class Lengths:
    """A length for each row, under the names that vLLM's buffers have."""

    def __init__(self, rows: int, backend: Backend) -> None:
        self.cpu = torch.zeros(rows, dtype=torch.int32)
        self.np, self.gpu = self.cpu.numpy(), torch.zeros(rows, dtype=torch.int32, device=backend.device)

    def set(self, row: int, length: int) -> None:
        self.np[row] = length
        self.gpu[row : row + 1].fill_(length)


class TokenIds:
    """Each row's tokens, under the name that vLLM's buffer has."""

    def __init__(self, rows: int, length: int, backend: Backend) -> None:
        self._rows, self._length, self._backend = rows, length, backend

    @cached_property
    def gpu(self) -> Tensor:
        """[rows, length] in int32. It is made on first use, since `scratch_bytes` counts it as not yet allocated."""
        return self._backend.allocate(4 * self._rows * self._length).view(torch.int32).view(self._rows, -1)


class Texts:
    """What vLLM's `LogitsProcRequestState` is made from."""

    def __init__(self, plugin: LogitsProcessors) -> None:
        engine, backend = plugin.engine, plugin.backend
        self.device = backend.device
        self.max_num_reqs = engine.max_requests
        self.vocab_size = engine.model.vocab_size
        self.all_token_ids = TokenIds(engine.max_requests, engine.max_model_len, backend)
        self.prompt_len, self.prefill_len, self.total_len = (Lengths(engine.max_requests, backend) for _ in range(3))
        self._backend = backend
        self._most_new = engine.max_drafts + 1  # tokens that a request gains in a step

    def add(self, row: int, tokens: Sequence[int], prompt_len: int) -> None:
        self.all_token_ids.gpu[row, : len(tokens)] = self._backend.upload(np.array(tokens, dtype=np.int32))
        self.prompt_len.set(row, prompt_len)
        self.prefill_len.set(row, len(tokens))
        self.total_len.set(row, len(tokens))

    def catch_up(self, sampled: SampledRows) -> None:
        """Writes the tokens that the last step has committed. They come just before each request's first row."""
        own = np.flatnonzero(sampled.drafts_before == 0)
        firsts, rows = self._backend.upload_all(own, sampled.rows[own])
        lengths, table = sampled.positions.device[firsts], self.all_token_ids.gpu
        newest = sampled.preceding(firsts, self._most_new)
        # The oldest go first, so a text's first token overwrites what lies before its start.
        for back in reversed(range(self._most_new)):
            table[rows, (lengths - 1 - back).clamp(0, table.shape[1] - 1)] = newest[:, -1 - back]
        self.total_len.gpu[rows] = lengths.int()


class Processors(WorkerExtension):
    def __init__(self, plugin: LogitsProcessors, config: Any) -> None:
        self._plugin, self._texts = plugin, Texts(plugin)
        states: Any = self._texts
        self._all = build_custom_logits_processors(config, states, False, config.model_config.logits_processors or ())
        self._arriving: dict[str, Any] = {}  # the `SamplingParams` of the requests that the coming step adds

    def before_step(self, scheduled: Any) -> None:
        self._arriving = {new.req_id: new.sampling_params for new in scheduled.scheduled_new_reqs}

    def _fail(self, request_id: str, processor: object, error: Exception) -> None:
        cause = f"the logits processor {type(processor).__name__} raised {type(error).__name__}: {error}"
        self._plugin.fail_request(request_id, cause)

    def add(self, request_id: str, row: int, tokens: Sequence[int], prompt_len: int) -> bool:
        self._texts.add(row, tokens, prompt_len)
        is_wanted = False
        for processor in self._all:  # each must hear of it, as each may still hold the row's last request
            try:
                is_wanted |= bool(processor.add_request(row, self._arriving[request_id]))
                processor.apply_staged_writes()
            except Exception as error:
                self._fail(request_id, processor, error)
        return is_wanted

    def apply(self, logits: Tensor, sampled: SampledRows) -> None:
        self._texts.catch_up(sampled)
        sampling = np.flatnonzero(np.diff(sampled.starts))
        context = self._context(sampled, sampling)
        for processor in self._all:
            before = logits.clone()
            if self._error_of(processor, logits, context) is None:
                continue
            logits.copy_(before)
            for index in sampling:  # to find whose request it was
                own = slice(sampled.starts[index], sampled.starts[index + 1])
                if error := self._error_of(processor, logits[own], self._context(sampled, index[None])):
                    logits[own] = before[own]
                    self._fail(sampled.batch.request_ids[index], processor, error)

    @staticmethod
    def _error_of(processor: Any, logits: Tensor, context: LogitsContext) -> Exception | None:
        try:
            result = processor.apply(logits, context)
            if getattr(result, "shape", None) != logits.shape:
                raise TypeError(f"apply must return logits of shape {list(logits.shape)}")
            if result is not logits:
                logits.copy_(result)
        except Exception as error:
            return error
        return None

    def _context(self, sampled: SampledRows, requests: Ints) -> LogitsContext:
        """For consecutive ones of the batch's requests that sample."""
        batch, own = sampled.batch, np.arange(sampled.starts[requests[0]], sampled.starts[requests[-1] + 1])
        rows = batch.rows[requests].astype(np.int32)
        by_row = (each[own].astype(np.int32) for each in (sampled.rows, sampled.drafts_before))
        indices, by_request, expanded, drafts_before = self._plugin.backend.upload_all(own, rows, *by_row)
        return LogitsContext(
            expanded_idx_mapping=expanded,
            idx_mapping=by_request,
            idx_mapping_np=rows,
            expanded_local_pos=drafts_before,
            input_ids=sampled.preceding(indices, 1)[:, 0],
            pos=sampled.positions.device[indices] - 1,
            seq_lens_upper_bound_np=(batch.positions_bound + batch.query_lens)[requests].astype(np.int32),
        )


def extend_worker(plugin: LogitsProcessors, config: Any, **_: Any) -> WorkerExtension | None:
    if not plugin.ranks.pipeline.is_last:
        return None
    plugin.processors = processors = Processors(plugin, config)
    return processors
