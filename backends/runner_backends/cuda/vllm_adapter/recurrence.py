"""The gated delta rule, Mamba2 and their gated norm. vLLM's kernels for them are in Triton, and run on every GPU."""

from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen
from vllm.third_party.flash_linear_attention.ops import chunk, fused_sigmoid_gating, kda, layernorm_guard

from runner_backends.cuda.vllm_adapter.conditions import HALF_TYPES
from runner_strategies import Backend, DeltaGates, GatedNorm, Ints, Refusal, StateSlots, StateSpace, starts_of

LARGEST_KEY, LARGEST_NORM = 256, 8192
DELTA_CHUNK, MAMBA_CHUNK = 64, 128  # the first is fixed in the kernels


def add_kernels(backend: Backend) -> None:
    """The stepwise kernels work on the pages themselves. The chunked ones work on a copy of each request's state."""
    backend.add_kernel(Backend.delta_rule, _launched(_delta_by_token, like=2), when=_takes_delta_by_token)
    backend.add_kernel(Backend.delta_rule, _launched(_delta_in_chunks, backend, like=2), when=_takes_delta_in_chunks)
    backend.add_kernel(Backend.state_space, _launched(_mamba_by_token), when=_takes_mamba_by_token)
    backend.add_kernel(Backend.state_space, _launched(_mamba_in_chunks, backend), when=_takes_mamba_in_chunks)
    backend.add_kernel(Backend.gated_normalize, _launched(_gated_norm), when=_takes_norm)


def _launched(fill: Callable[..., None], *first: Any, like: int = 0) -> Callable[..., Tensor]:
    """A kernel that calls `fill(*first, out, *operands)`. `out` has the shape and type of operand number `like`."""

    @wraps(fill)
    def kernel(backend: Backend, *operands: Any) -> Tensor:
        out = backend.empty(*operands[like].shape, dtype=operands[like].dtype)
        backend.launch(fill, *first, out, *operands)
        return out

    return kernel


def _chunks(slots: StateSlots, size: int) -> tuple[Ints, Ints, Ints]:
    """Each chunk's request, its number within that request, and the index of each request's first chunk."""
    firsts = starts_of(-(-np.diff(slots.query_starts.on_host()) // size))
    owners = np.arange(len(slots.sources)).repeat(np.diff(firsts))
    return owners, np.arange(len(owners)) - firsts[owners], firsts


def _stepwise_blocks(states: Tensor, slots: StateSlots) -> tuple[Tensor, Tensor]:
    """The sources as [R, 1], and the targets as [R, width]."""
    sources = slots.sources[:, None]
    targets = slots.targets[: len(sources), None] if slots.width == 1 else slots.by_request()[1]
    if slots.may_be_fresh:  # the kernels cannot start from zeros, so one of the request's targets is zeroed for them
        zeroed = targets.amax(1, keepdim=True).masked_fill(sources >= 0, -1)
        slots.write(states, zeroed[:, 0], states.new_zeros(()))
        sources = torch.maximum(sources, zeroed)
    return sources, targets


def _refuse_capture(x: Tensor) -> None:
    """Only the prefill that measures memory gets here in a capture. It then runs instead, which tunes the kernels."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Refusal("vLLM's chunked recurrences tune themselves, which a capture does not allow")


def _takes_delta_by_token(key: Tensor, value: Tensor, a: Tensor, states: Tensor, slots: StateSlots) -> bool:
    size = key.shape[2]
    has_sizes = a.dim() == 2 or slots.width == 1 or (key.shape == value.shape and size & (size - 1) == 0)
    return slots.is_stepwise and size <= LARGEST_KEY and has_sizes and states[0].is_contiguous()


def _delta_by_token(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    a: Tensor,
    b: Tensor,
    gates: DeltaGates,
    states: Tensor,
    slots: StateSlots,
) -> None:
    sources, targets = _stepwise_blocks(states, slots)
    # The kernels start from the column of the last accepted token. So the source goes in a column that no token has.
    settings = {
        "initial_state": states,
        "cu_seqlens": slots.query_starts.device,
        "ssm_state_indices": torch.cat([targets, sources], dim=1),
        "num_accepted_tokens": torch.full_like(slots.sources, slots.width + 1),
        "use_qk_l2norm_in_kernel": True,
    }
    if a.dim() == 3 and slots.width > 1:  # with a decay for each channel, the fused kernel misreads a second token's
        terms = (term[None].contiguous() for term in (query, key, value, gates.log_decay(a), gates.strength(b)))
        result, _ = kda.fused_recurrent_kda_fwd(*terms, scale=key.shape[2] ** -0.5, **settings)
    else:
        result, _ = fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update(
            *(gates.rate.neg().log(), a, b, gates.bias, query[None], key[None], value[None]),
            is_kda=a.dim() == 3,
            beta_scale=gates.beta_scale,
            **settings,
        )
    is_padding = torch.arange(len(out), device=out.device) >= slots.query_starts.device[-1]
    torch.where(is_padding[:, None, None], out.new_zeros(()), result[0], out=out)


def _takes_delta_in_chunks(key: Tensor, a: Tensor, slots: StateSlots) -> bool:
    has_heads = a.dim() == 2 or a.shape[1] == key.shape[1]  # Kimi's kernel shares no key between heads
    return slots.is_chunked and key.dtype in HALF_TYPES and key.shape[2] <= LARGEST_KEY and has_heads


def _delta_in_chunks(
    backend: Backend,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    a: Tensor,
    b: Tensor,
    gates: DeltaGates,
    states: Tensor,
    slots: StateSlots,
) -> None:
    _refuse_capture(out)
    carried = slots.read(states, slots.sources).float()
    terms = [term[None] for term in (query, key, value, gates.log_decay(a), gates.strength(b))]
    settings = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    if a.dim() == 2:
        owners, numbers, firsts = _chunks(slots, DELTA_CHUNK)
        out[None], carried = chunk.chunk_gated_delta_rule(
            *terms,
            initial_state=carried,
            cu_seqlens=slots.query_starts.device,
            chunk_indices=backend.upload(np.stack([owners, numbers], axis=1).astype(np.int32)),
            chunk_offsets=backend.upload(firsts),
            **settings,
        )
    else:  # given several requests, Kimi's kernel would wait for the device to learn their lengths
        for request, (start, end) in enumerate(pairwise(slots.query_starts.on_host())):
            own = (term[:, start:end].clone() for term in terms)  # it overwrites the values
            out[start:end], carried[request] = kda.chunk_kda(*own, initial_state=carried[None, request], **settings)
    slots.write(states, slots.last_targets(), carried)


def _takes_mamba_by_token(slots: StateSlots) -> bool:
    return slots.is_stepwise


def _mamba_by_token(
    out: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, space: StateSpace, states: Tensor, slots: StateSlots
) -> None:
    sources, targets = _stepwise_blocks(states, slots)
    bias, is_clamped = space.step_bias, space.step_range != (0, inf)
    if is_clamped:  # this kernel has no limits, so it gets the finished steps
        dt, bias = space.steps(dt), torch.zeros_like(bias)
    selective_state_update(
        *(states, x, dt[..., None].expand_as(x), space.rate[:, None, None].expand_as(states[0]), b, c),
        D=space.skip[:, None].expand_as(x[0]),
        dt_bias=bias[:, None].expand_as(x[0]),
        dt_softplus=not is_clamped,
        state_batch_indices=sources,
        dst_state_batch_indices=targets,
        null_block_id=-1,
        out=out.zero_(),
        num_accepted_tokens=torch.ones_like(slots.sources),
        cu_seqlens=slots.query_starts.device,
    )


def _takes_mamba_in_chunks(slots: StateSlots) -> bool:
    return slots.is_chunked


def _mamba_in_chunks(
    backend: Backend,
    out: Tensor,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    space: StateSpace,
    states: Tensor,
    slots: StateSlots,
) -> None:
    _refuse_capture(out)
    owners, numbers, firsts = _chunks(slots, MAMBA_CHUNK)
    chunk_starts = np.append(np.array(slots.query_starts.on_host())[owners] + numbers * MAMBA_CHUNK, len(x))
    finals = mamba_chunk_scan_combined_varlen(
        *(x, dt, space.rate, b, c, MAMBA_CHUNK, slots.query_starts.device),
        cu_chunk_seqlens=backend.upload(chunk_starts.astype(np.int32)),
        last_chunk_indices=backend.upload(firsts[1:].astype(np.int32) - 1),
        seq_idx=backend.upload(owners.astype(np.int32)),
        out=out,
        D=space.skip,
        dt_bias=space.step_bias,
        initial_states=slots.read(states, slots.sources),
        dt_softplus=True,
        dt_limit=space.step_range,
        state_dtype=states.dtype,
    )
    slots.write(states, slots.last_targets(), finals)


def _takes_norm(x: Tensor, gate: Tensor) -> bool:
    return x.numel() > 0 and x.shape[2] <= LARGEST_NORM and x.stride(2) == gate.stride(2) == 1


def _gated_norm(out: Tensor, x: Tensor, gate: Tensor, norm: GatedNorm) -> None:
    row = norm.gain.numel()  # one group if they share the gain, and otherwise all of a token's
    layernorm_guard.layer_norm_fwd(
        *(x.reshape(-1, row), norm.gain.flatten(), None, norm.eps),
        z=gate.reshape(-1, row),
        out=out.view(-1, row),
        group_size=x.shape[2],
        norm_before_gate=not norm.gate_first,
        is_rms_norm=True,
        activation="sigmoid" if norm.sigmoid else "swish",
    )
