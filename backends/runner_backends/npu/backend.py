"""The npu backend: its runtime, its layouts, and which operands each of Ascend's operators takes."""

from importlib import import_module
from typing import Any, cast

import torch
from attrs import frozen
from torch import Tensor

from runner_backends.npu import attention, products
from runner_backends.npu import cache as caches
from runner_backends.npu import prolog as prologs
from runner_backends.npu.cache import NpuCache
from runner_backends.npu.graphs import AclGraphs
from runner_backends.npu.sampling import NpuSampling
from runner_strategies import (
    Activation,
    AnyWeight,
    Backend,
    DevicePlatform,
    EngineTraits,
    GraphPool,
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
    """The table `[plugins.npu]`. Ascend's documentation forbids the last two, but they work in practice."""

    kv_nz: bool = False
    """Whether a decode node keeps its latent cache in NZ, Ascend's tiled layout."""
    paged_attention: bool = True
    """Whether fused attention takes packed queries over a paged cache. If not, the slow portable default runs."""
    latent_lse: bool = True
    """Whether fused latent attention returns its log-sum-exp. If not, the slow portable default runs under `dcp`."""


def _is_rms(norm: Norm) -> bool:
    return not norm.centred and norm.bias is None


def _takes_routing(logits: Tensor, routing: Routing) -> bool:
    """The operator always renormalises sigmoid scores, as DeepSeek V3 does."""
    group_size = logits.shape[1] // routing.groups
    padded_experts = -(-group_size // 32) * 32 * routing.groups
    return routing.sigmoid and routing.renormalize and group_size > 2 and padded_experts <= 2048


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


def _placed(result: Partial, query: Tensor, out: Tensor | None) -> Partial:
    """The result in `out`, or else in the query's type."""
    return Partial(result.out.to(query.dtype) if out is None else out.copy_(result.out), result.lse)


class NpuBackend(NpuSampling):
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
    )
    default_graph_update = "host_params"
    needs_host_params = True
    block_size = 128
    dtypes = (torch.bfloat16, torch.float16)
    rope_apart = True

    def __init__(self, options: NpuOptions) -> None:
        super().__init__(options)
        try:
            torch_npu = import_module("torch_npu")
        except ImportError as error:
            raise Refusal(f"the npu backend needs the npu extra and CANN: {error}") from error
        self.runtime = torch_npu.npu
        if not self.runtime.is_available():
            raise Refusal("the npu backend needs an Ascend device that torch_npu can use")
        self.runtime.config.allow_internal_format = True
        self.device = cast(Any, torch.empty(0)).npu().device
        self.default_packing = products.packing_from_environment()
        self._graphs = AclGraphs(self.runtime, torch_npu._C._weak_ref_tensor)
        self._fused_attention = attention.FusedAttention(self._graphs, self.device)

    def check_engine(self, engine: EngineTraits) -> None:
        """Also refuses `kv_nz` wherever a block could be converted twice."""
        super().check_engine(engine)
        receives_every_block = engine.decode_only and not engine.prefix_caching
        if self.options.kv_nz and not (receives_every_block and engine.model.config.get("kv_lora_rank")):
            raise Refusal("kv_nz is for a decode node with latent attention and without prefix caching")

    def graph_pool(self) -> GraphPool:
        """A pool of ACL graphs."""
        return self._graphs.pool()

    def pack(self, weight: Weight) -> AnyWeight:
        """The weight in NZ, if its operator reads that."""
        return products.pack(weight)

    def prepare_prolog(self, prolog: LatentProlog, prepare: Prepare) -> LatentProlog:
        """The weights as the fused operator wants them, if it takes their sizes."""
        return prologs.fused(prolog, prepare) or super().prepare_prolog(prolog, prepare)

    def kv_cache(self, pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None = None) -> KVCache:
        """An `NpuCache` in the pages' memory."""
        return caches.lay_out(pages, key_size, value_size, rope_pages, nz=self.options.kv_nz)

    def scratch_cache(self, like: KVCache, tokens: int) -> KVCache:
        """An `NpuCache` if `like` is one, so that the fused prolog can write to it."""
        if type(like) is not NpuCache or like.rope is None:
            return super().scratch_cache(like, tokens)
        latent, rope = (t.new_empty(-(-tokens // like.block_size), *t.shape[1:]) for t in (like.keys, like.rope))
        return NpuCache(latent, latent, rope)

    def adopt_blocks(self, cache: KVCache, blocks: Tensor) -> None:
        """Converts received blocks to NZ, under `kv_nz`."""
        if type(cache) is NpuCache and cache.is_nz:
            caches.convert_to_nz(cache, blocks)

    @kernel(Backend.linear, when=products.takes)
    def _linear(
        self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        return products.linear(x, weight, bias, dtype or x.dtype)

    @kernel(Backend.normalize, when=_is_rms)
    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return cast(Tensor, torch.ops.npu.npu_rms_norm(x, norm.gain.to(x.dtype), norm.eps)[0])

    @kernel(Backend.add_normalize, when=_is_rms)
    def _add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        out, _, summed = torch.ops.npu.npu_add_rms_norm(x, residual, norm.gain.to(x.dtype), norm.eps)
        return out, summed

    @kernel(Backend.activate, when=lambda activation, gated: gated and activation == Activation.SILU)
    def _swiglu(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return cast(Tensor, torch.ops.npu.npu_swiglu(x))

    # The kernel reorders lanes. Its condition reads only the rotary, so a query and its keys are treated alike.
    @kernel(Backend.rotate, when=lambda rotary: rotary.table.shape[1] % 32 == 0)
    def _rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """Interleaved pairs end up half the rotated size apart, as the fused prolog leaves them."""
        size, table = rotary.table.shape[1], rotary.table.to(x.dtype)
        if rotary.interleaved:
            x[..., :size] = torch.cat([x[..., 0:size:2], x[..., 1:size:2]], dim=2)
        if x.shape[2] % 32:  # the operator needs a head size that is a multiple of 32
            x = x[..., :size]
        rotated, _ = torch.ops.npu.npu_mrope(positions, x.flatten(1), x[:, 0], table, x.shape[2])
        x.copy_(rotated.view(x.shape))

    @kernel(Backend.write_kv, when=lambda cache: type(cache) is NpuCache)
    def _write_kv(self, cache: NpuCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        cache.write(cache.slots(slots), keys, values)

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
        return _placed(self._fused_attention.paged(query, cache, sequences, scoring), query, out)

    @kernel(Backend.paged_attention, when=attention.takes_sparse)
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
        return _placed(attention.sparse(query, cache, sequences, scoring, selected), query, out)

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

    @kernel(Backend.latent_prolog, when=prologs.takes)
    def _latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: prologs.FusedProlog, cache: NpuCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        return prologs.run(hidden, positions, prolog, cache, slots)

    @kernel(Backend.select_tokens, when=attention.takes_index)
    def _select_tokens(
        self, query: Tensor, weights: Tensor, cache: NpuCache, sequences: Sequences, out: Tensor, scores: None = None
    ) -> None:
        attention.index(query, weights, cache, sequences, out)

    @kernel(Backend.route, when=_takes_routing)
    def _route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k(
            logits,
            routing.top_k,
            bias=routing.bias,
            k_group=routing.top_groups,
            group_count=routing.groups,
            group_select_mode=int(routing.bias is not None),
            norm_type=1,
            routed_scaling_factor=routing.scale,
        )
        return weights, ids.long() if routing.local_ids is None else routing.local_ids[ids]

    @kernel(Backend.experts, when=lambda gate_up, down: products.takes(gate_up) and products.takes(down))
    def _experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, shared: Tensor | None
    ) -> Tensor:
        out = products.experts(x, weights, ids, gate_up, down)
        return out if shared is None else out + shared
