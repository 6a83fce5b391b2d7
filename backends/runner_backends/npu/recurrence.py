"""The gated delta rule on Ascend. torch_npu has no operator for Kimi's variant or for Mamba2."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_backends import AcceleratorBackend
from runner_strategies import Backend, DeltaGates, StateSlots, kernel

LONGEST_STEPWISE, MOST_STEPWISE_HEADS, LARGEST_STEPWISE_SIZE = 8, 256, 256
MOST_CHUNKED_HEADS, CHUNKED_SIZE = 64, 128


def _has_types(value: Tensor, a: Tensor, states: Tensor) -> bool:
    """The operators keep a state in bfloat16, so they would spoil one that was asked for in float32."""
    return a.dim() == 2 and value.dtype == states.dtype == torch.bfloat16


def _takes_stepwise(value: Tensor, a: Tensor, states: Tensor, slots: StateSlots) -> bool:
    fits = states.shape[1] <= MOST_STEPWISE_HEADS and max(states.shape[2:]) <= LARGEST_STEPWISE_SIZE
    return _has_types(value, a, states) and fits and slots.is_stepwise and slots.width <= LONGEST_STEPWISE


def _takes_chunked(backend: Any, value: Tensor, a: Tensor, states: Tensor, slots: StateSlots) -> bool:
    fits = states.shape[1] <= MOST_CHUNKED_HEADS and states.shape[2:] == (CHUNKED_SIZE, CHUNKED_SIZE)
    return _has_types(value, a, states) and fits and slots.is_chunked and backend.options.chunked_delta_rule


def _run(operator: Any, operands: tuple[Tensor, ...], gates: DeltaGates, **states: Tensor) -> Any:
    query, key, value, a, b = operands
    query, key = (F.normalize(part.float(), dim=2, eps=1e-3).bfloat16().contiguous() for part in (query, key))
    gating = {"g": gates.log_decay(a).contiguous(), "beta": gates.strength(b).bfloat16().contiguous()}
    return operator(query, key, value.contiguous(), scale=key.shape[2] ** -0.5, **gating, **states)


class NpuRecurrence(AcceleratorBackend):
    """The part of the npu backend that computes recurrent layers.

    The operators want dense states, and a page holds more than a state. So they work on copies.
    """

    @kernel(Backend.delta_rule, when=_takes_stepwise)
    def _delta_by_token(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        a: Tensor,
        b: Tensor,
        gates: DeltaGates,
        states: Tensor,
        slots: StateSlots,
    ) -> Tensor:
        """The operator takes no empty request, so each gets `width` tokens, and the results of the extra ones go."""
        tokens, targets = slots.by_request()
        copies = states.new_empty(tokens.numel(), *states.shape[1:])
        copies[:: slots.width] = slots.read(states, slots.sources)
        results = _run(
            torch.ops.npu.npu_recurrent_gated_delta_rule,
            tuple(operand[tokens.flatten()] for operand in (query, key, value, a, b)),
            gates,
            state=copies,
            actual_seq_lengths=torch.full_like(slots.sources, slots.width),
            ssm_state_indices=torch.arange(len(copies), dtype=torch.int32, device=states.device),
        )
        slots.write(states, targets.flatten(), copies)
        return slots.packed(results.unflatten(0, tokens.shape))

    @kernel(Backend.delta_rule, when=_takes_chunked)
    def _delta_in_chunks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        a: Tensor,
        b: Tensor,
        gates: DeltaGates,
        states: Tensor,
        slots: StateSlots,
    ) -> Tensor:
        result, finals = _run(
            torch.ops.npu.npu_chunk_gated_delta_rule,
            (query, key, value, a, b),
            gates,
            initial_state=slots.read(states, slots.sources),
            actual_seq_lengths=slots.query_starts.device.diff().int(),
        )
        slots.write(states, slots.last_targets(), finals)
        return cast(Tensor, result)
