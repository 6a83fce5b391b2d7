"""The npu backend: its runtime, its layouts, and which operands each of Ascend's operators takes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, cast

import torch
from attrs import frozen
from torch import Tensor

from runner_backends.npu import attention, encoded, experts, mc2, products, rows, schemes, sparse, weights, widening
from runner_backends.npu import cache as caches
from runner_backends.npu import prolog as prologs
from runner_backends.npu.cache import NpuCache
from runner_backends.npu.encoded import EncodedCache
from runner_backends.npu.graphs import AclGraphs, refuse_task_queue
from runner_backends.npu.memo import PassMemo
from runner_backends.npu.recurrence import NpuRecurrence
from runner_backends.npu.sampling import NpuSampling
from runner_strategies import (
    Activation,
    AnyWeight,
    Backend,
    CacheFormat,
    DeviceAllToAll,
    DevicePlatform,
    EngineTraits,
    ExpertMLP,
    ExpertSite,
    GraphPool,
    Group,
    InputQuantization,
    KVCache,
    LatentProlog,
    Norm,
    Partial,
    Prepare,
    Refusal,
    Rotary,
    Routing,
    Scoring,
    Sequences,
    Weight,
    kernel,
)


@frozen
class NpuOptions:
    """The table `[plugins.npu]`. Ascend's documentation forbids the last three, but they work in practice."""

    kv_nz: bool = False
    """Whether a decode node keeps its latent cache in NZ, Ascend's tiled layout."""
    paged_attention: bool = True
    """Whether fused attention takes packed queries over a paged cache. If not, the slow portable default runs."""
    latent_lse: bool = True
    """Whether fused latent attention returns its log-sum-exp. If not, the slow portable default runs under `dcp`."""
    chunked_delta_rule: bool = True
    """Whether the chunked delta rule takes long queries and any decay. If not, prefill runs the portable default."""


def _takes_paged(
    backend: "NpuBackend",
    query: Tensor,
    cache: KVCache,
    sequences: Sequences,
    scoring: Scoring,
    selected: Tensor | None,
) -> bool:
    if type(cache) is not NpuCache or selected is not None or not backend.options.paged_attention:
        return False
    needs_latent_lse = cache.rope is not None and sequences.visible is not None
    is_allowed = backend.options.latent_lse or not needs_latent_lse
    return is_allowed and attention.takes_paged(query, cache, sequences, scoring)


def _takes_int8(
    backend: "NpuBackend",
    query: Tensor,
    cache: KVCache,
    sequences: Sequences,
    scoring: Scoring,
    selected: Tensor | None,
) -> bool:
    if type(cache) is not EncodedCache or selected is not None or not backend.options.paged_attention:
        return False
    return attention.takes_int8(query, cache, sequences, scoring)


def _takes_whole_prolog(backend: "NpuBackend", prolog: LatentProlog, cache: KVCache) -> bool:
    return not backend._keeps_lanes and prologs.takes_whole(prolog, cache)


def _takes_prolog_steps(backend: "NpuBackend", prolog: LatentProlog, cache: KVCache) -> bool:
    return not backend._keeps_lanes and prologs.takes_steps(prolog, cache)


def _placed(result: Partial, query: Tensor, out: Tensor | None) -> Partial:
    """The result in `out`, or else in the query's type."""
    if out is result.out:
        return result
    return Partial(result.out.to(query.dtype) if out is None else out.copy_(result.out), result.lse)


class NpuBackend(NpuSampling, NpuRecurrence):
    """Ascend's operators through torch_npu, and ACL graphs."""

    Options = NpuOptions
    platform = DevicePlatform(
        device_type="npu",
        module="torch_npu",
        needs="the npu extra and CANN",
        dispatch_key="PrivateUse1",
        collectives="hccl",
        ray_resource="NPU",
        visible_devices_variable="ASCEND_RT_VISIBLE_DEVICES",
        transfer_alignment=2 << 20,
        transfer_protocol="ascend",
        transfer_splits_heads=False,
    )
    default_graph_update = "host_params"
    needs_host_params = True
    block_size = 128
    dtypes = (torch.bfloat16, torch.float16)
    rope_apart = True
    device_type: ClassVar[str] = "npu"
    """torch's name for the device that its tensors are on."""

    def __init__(self, options: NpuOptions) -> None:
        super().__init__(options)
        try:
            torch_npu = import_module("torch_npu")
        except ImportError as error:
            raise Refusal(f"the npu backend needs the npu extra and CANN: {error}") from error
        self.runtime = torch_npu.npu
        if not self.runtime.is_available():
            raise Refusal("the npu backend needs an Ascend device that torch_npu can use")
        # Nothing here opens the device, as a server's parent process makes a backend too, and may fork afterwards.
        self.device = torch.device(self.device_type)
        if self.runtime.is_initialized():
            self.device = torch.device(self.device_type, self.runtime.current_device())
        self.default_packing = weights.packing_from_environment()
        self._weak = torch_npu._C._weak_ref_tensor
        self._memo = PassMemo()
        self._model_dtype = self.dtypes[0]
        self._model_config: Mapping[str, Any] = {}
        self._mc2_name = ""
        self._keeps_lanes = False  # whether rope must leave a key's lanes in the checkpoint's order

    @cached_property
    def _fused_attention(self) -> attention.FusedAttention:
        """It is never first made inside a capture, since `graph_pool` needs it."""
        return attention.FusedAttention(AclGraphs(self.runtime, self._weak, self._memo), self._memo, self.device)

    def check_engine(self, engine: EngineTraits) -> None:
        """Also refuses `kv_nz` wherever a block could be converted twice."""
        super().check_engine(engine)
        self._model_dtype, self._model_config = engine.model.dtype, engine.model.config
        receives_every_block = engine.decode_only and not engine.prefix_caching
        if self.options.kv_nz and not (receives_every_block and engine.model.config.get("kv_lora_rank")):
            raise Refusal("kv_nz is for a decode node with latent attention and without prefix caching")

    def check_graphs(self) -> None:
        """Refuses a task queue that torch_npu cannot capture."""
        refuse_task_queue()

    def versions(self) -> dict[str, str]:
        """The device and CANN."""
        device = f"{self.runtime.device_count()} x {self.runtime.get_device_name()}"
        return {"device": device, "CANN": self.runtime.utils.get_cann_version("CANN") or "unknown"}

    def graph_pool(self) -> GraphPool:
        """A pool of ACL graphs."""
        return self._fused_attention.graphs.pool()

    def input_rounding(self, weight: Weight) -> InputQuantization | None:
        """What an operator can do. The fused prolog rounds only by token, so its weights give up static rounding."""
        is_for_prolog = self._model_dtype == torch.bfloat16 and prologs.may_read(weight, self._model_config)
        return schemes.best_rounding(weight, prefers_by_token=is_for_prolog)

    def pack(self, weight: Weight) -> AnyWeight:
        """The weight in its operator's layout, and in NZ if the operator reads that."""
        self.runtime.config.allow_internal_format = True
        return weights.pack(weight, self._model_dtype)

    @contextmanager
    def editing(self, weight: AnyWeight) -> Iterator[list[Tensor]]:
        """Values in NZ are edited as a plain copy."""
        is_nz = isinstance(weight, weights.NpuWeight) and weight.is_nz
        plain = weights.out_of_nz(cast(weights.NpuWeight, weight)) if is_nz else nullcontext(weight)
        with plain as editable, super().editing(editable) as tensors:
            yield tensors

    def device_all_to_all(self, site: ExpertSite, group: Group) -> DeviceAllToAll:
        """The MC2 operators. All layers share one communicator."""
        most_tokens = mc2.most_tokens(site, group.size, soc := self.runtime.get_soc_version())
        self._mc2_name = self._mc2_name or mc2.own_communicator(group, self.device)
        return mc2.MC2(self, site, group, self._mc2_name, soc, most_tokens)

    def prepare_prolog(self, prolog: LatentProlog, prepare: Prepare) -> LatentProlog:
        """The weights as the fused operator wants them, if it takes their sizes."""
        return prologs.fused(prolog, prepare) or super().prepare_prolog(prolog, prepare)

    def kv_cache(self, pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None = None) -> KVCache:
        """An `NpuCache` in the pages' memory."""
        return caches.lay_out(pages, key_size, value_size, rope_pages, nz=self.options.kv_nz)

    def check_cache_format(self, format: CacheFormat) -> None:
        """Refuses FP8, and any 8-bit cache under `kv_nz`."""
        encoded.check(format, nz=self.options.kv_nz)

    def quantized_cache(self, pages: Tensor, format: CacheFormat, rope_pages: Tensor | None = None) -> KVCache:
        """An `EncodedCache` in the pages' memory."""
        self.check_cache_format(format)
        # The rope operators reorder interleaved lanes, which would then meet other lanes' scales.
        self._keeps_lanes |= encoded.scales_keys_by_channel(format)
        return encoded.lay_out(pages, format, rope_pages)

    def scratch_cache(self, like: KVCache, tokens: int) -> KVCache:
        """An `NpuCache` if `like` is one of this backend's, so that the fused prolog can write to it."""
        stored = like.stored if type(like) is EncodedCache else like
        if type(stored) is not NpuCache or stored.rope is None:
            return super().scratch_cache(like, tokens)
        return caches.scratch(like, tokens, nz=stored.is_nz)

    def adopt_blocks(self, cache: KVCache, blocks: Tensor) -> None:
        """Converts received blocks to NZ, under `kv_nz`."""
        if type(cache) is NpuCache and cache.is_nz:
            caches.convert_to_nz(cache, blocks)

    @kernel(Backend.linear, when=weights.takes)
    def _linear(
        self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        return products.linear(x, weight, bias, dtype or x.dtype)

    @kernel(Backend.linear_per_head, when=products.takes_per_head)
    def _linear_per_head(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(products.per_head(x, weight))

    @kernel(Backend.normalize, when=lambda norm: not norm.centred)
    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rows.with_bias(torch.ops.npu.npu_rms_norm(x, norm.gain, norm.eps)[0], norm)

    @kernel(Backend.normalize, when=lambda norm: norm.centred)
    def _layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rows.layer_norm(x, norm)

    @kernel(Backend.add_normalize, when=lambda norm: not norm.centred)
    def _add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        out, _, summed = torch.ops.npu.npu_add_rms_norm(x, residual, norm.gain_in(x.dtype), norm.eps)
        return rows.with_bias(out, norm), summed

    @kernel(Backend.activate, when=lambda gated: gated)
    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return rows.gated(x, activation)

    @kernel(Backend.rotate, when=rows.takes_rotary)
    def _rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        rows.rotate((x,), positions, rotary, keep_lanes=self._keeps_lanes)

    @kernel(Backend.rotate_pair, when=rows.takes_rotary)
    def _rotate_pair(self, query: Tensor, key: Tensor, positions: Tensor, rotary: Rotary) -> None:
        rows.rotate((query, key), positions, rotary, keep_lanes=self._keeps_lanes)

    @kernel(Backend.write_kv, when=lambda cache: type(cache) is NpuCache)
    def _write_kv(self, cache: NpuCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        cache.write(cache.slots(self._memo, slots), keys, values)

    @kernel(Backend.write_kv, when=lambda cache: type(cache) is EncodedCache)
    def _write_int8(self, cache: EncodedCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        cache.write(cache.stored.slots(self._memo, slots), keys, values)

    @kernel(
        Backend.read_keys, when=lambda cache: type(cache) is NpuCache and cache.rope is not None and not cache.is_nz
    )
    def _read_latents(self, cache: NpuCache, blocks: Tensor, start: int, end: int) -> Tensor:
        return caches.read_latents(cache, blocks, start, end)

    @kernel(Backend.paged_attention, when=_takes_paged)
    def _paged_attention(
        self,
        query: Tensor,
        cache: NpuCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: None = None,
        out: Tensor | None = None,
    ) -> Partial:
        return _placed(self._fused_attention.paged(query, cache, sequences, scoring, out), query, out)

    @kernel(Backend.paged_attention, when=sparse.takes_attention)
    def _sparse_attention(
        self,
        query: Tensor,
        cache: NpuCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor,
        out: Tensor | None = None,
    ) -> Partial:
        return _placed(sparse.attend(self._memo, query, cache, sequences, scoring, selected), query, out)

    @kernel(Backend.paged_attention, when=_takes_int8)
    def _int8_attention(
        self,
        query: Tensor,
        cache: EncodedCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: None = None,
        out: Tensor | None = None,
    ) -> Partial:
        return _placed(self._fused_attention.paged_int8(query, cache, sequences, scoring), query, out)

    @kernel(Backend.paged_attention, when=widening.takes)
    def _widened_attention(
        self,
        query: Tensor,
        cache: EncodedCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        return _placed(widening.attend(self, query, cache, sequences, scoring, selected), query, out)

    @kernel(Backend.attention, when=attention.takes_unpaged)
    def _attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        return self._fused_attention.unpaged(query, keys, values, scoring)

    @kernel(Backend.merge, when=lambda first: first.out.shape[2] % 8 == 0 and first.out.shape[2] <= 512)
    def _merge(self, first: Partial, second: Partial) -> Partial:
        shape = first.out.shape
        lses = [part.lse.clamp(min=-1e30).flatten() for part in (first, second)]  # two infinities would give NaN
        outs = [part.out.float().reshape(-1, shape[2]) for part in (first, second)]
        out, lse = torch.ops.npu.npu_attention_update(lses, outs, 1)
        return Partial(out.view(shape), lse.masked_fill(lse < -1e29, -torch.inf).view(shape[:2]))

    @kernel(Backend.latent_prolog, when=_takes_whole_prolog)
    def _latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: prologs.FusedProlog, cache: NpuCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        return prologs.run_whole(self._memo, hidden, positions, prolog, cache, slots)

    @kernel(Backend.latent_prolog, when=_takes_prolog_steps)
    def _latent_prolog_in_steps(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: NpuCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        return prologs.run_steps(self, self._memo, hidden, positions, prolog, cache, slots)

    @kernel(Backend.latent_prolog, when=lambda cache: type(cache) is EncodedCache and cache.stored.rope is not None)
    def _latent_prolog_into_int8(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: EncodedCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The fused operator could write int8 itself, but it would then quantise the query too."""
        tokens = len(hidden)
        staging, in_order = caches.scratch(cache, tokens, nz=False), torch.arange(tokens, device=hidden.device)
        result = self.latent_prolog(hidden, positions, prolog, staging, in_order)
        self.write_kv(cache, self.read_keys(staging, in_order, 0, tokens), None, slots)
        return result

    @kernel(Backend.select_tokens, when=sparse.takes_index)
    def _select_tokens(
        self, query: Tensor, weights: Tensor, cache: NpuCache, sequences: Sequences, out: Tensor, scores: None = None
    ) -> None:
        sparse.index(self._memo, query, weights, cache, sequences, out)

    @kernel(Backend.select_tokens, when=widening.takes_index)
    def _select_widened(
        self,
        query: Tensor,
        weights: Tensor,
        cache: EncodedCache,
        sequences: Sequences,
        out: Tensor,
        scores: None = None,
    ) -> None:
        widening.index(self, query, weights, cache, sequences, out)

    @kernel(Backend.route, when=experts.takes_routing, honours=["expert_scales"])
    def _route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return experts.route(logits, routing)

    @kernel(Backend.experts)
    def _experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, shared: Tensor | None
    ) -> Tensor:
        return self._custom_experts(x, weights, ids, gate_up, down, shared, experts.SWIGLU)

    @kernel(Backend.custom_experts, honours=["relu2", "ungated", "limits_activated"])
    def _custom_experts(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: AnyWeight,
        down: AnyWeight,
        shared: Tensor | None,
        mlp: ExpertMLP,
    ) -> Tensor:
        out = experts.mix(self, x, weights, ids, gate_up, down, mlp)
        return out if shared is None else out.add_(shared)
