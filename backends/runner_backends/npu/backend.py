from importlib import import_module
from typing import Any, cast

import torch
from attrs import frozen
from torch import Tensor

from runner_backends.accelerator import AcceleratorBackend
from runner_backends.npu import attention, composed, products
from runner_backends.npu import cache as caches
from runner_backends.npu import prolog as prologs
from runner_backends.npu.cache import NpuCache
from runner_backends.npu.graphs import AclGraphs
from runner_strategies import (
    Activation,
    AnyWeight,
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
)


@frozen
class NpuOptions:
    kv_nz: bool = False  # keep a decode node's latent cache in NZ
    # Where Ascend's documentation forbids what works in practice. False takes a slow, plain way.
    paged_attention: bool = True
    latent_lse: bool = True


class NpuBackend(AcceleratorBackend):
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
        self._attention = attention.FusedAttention(self._graphs, self.device)

    def check_engine(self, engine: EngineTraits) -> None:
        super().check_engine(engine)
        all_received = engine.decode_only and not engine.prefix_caching  # so no block is converted twice
        if self.options.kv_nz and not (all_received and engine.model.config.get("kv_lora_rank")):
            raise Refusal("kv_nz is for a decode node with latent attention and without prefix caching")

    def graph_pool(self) -> GraphPool:
        return self._graphs.pool()

    def pack(self, weight: Weight) -> AnyWeight:
        return products.pack(weight)

    def linear(
        self, x: Tensor, weight: AnyWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        return products.linear(x, weight, bias, dtype or x.dtype)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centred or norm.bias is not None:
            return super().normalize(x, norm)
        return cast(Tensor, torch.ops.npu.npu_rms_norm(x, norm.gain.to(x.dtype), norm.eps)[0])

    def add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        if norm.centred or norm.bias is not None:
            return super().add_normalize(x, residual, norm)
        out, _, summed = torch.ops.npu.npu_add_rms_norm(x, residual, norm.gain.to(x.dtype), norm.eps)
        return out, summed

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if gated and activation == Activation.SILU:
            return cast(Tensor, torch.ops.npu.npu_swiglu(x))
        return super().activate(x, activation, gated)

    def rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        """Neighbouring pairs end up half a head apart, as the fused prolog leaves them."""
        size = rotary.table.shape[1]
        if rotary.interleaved:
            x[..., :size] = torch.cat([x[..., 0:size:2], x[..., 1:size:2]], dim=2)
        if size % 32 or x.shape[2] % 32:
            super().rotate(x, positions, Rotary(rotary.table, interleaved=False))
        else:
            table = rotary.table.to(x.dtype)
            x.copy_(torch.ops.npu.npu_mrope(positions, x.flatten(1), x[:, 0], table, x.shape[2])[0].view(x.shape))

    def kv_cache(self, pages: Tensor, key_size: int, value_size: int, rope_pages: Tensor | None = None) -> KVCache:
        return caches.lay_out(pages, key_size, value_size, rope_pages, nz=self.options.kv_nz)

    def scratch_cache(self, like: KVCache, tokens: int) -> KVCache:
        assert isinstance(like, NpuCache)
        assert like.rope is not None
        latent, rope = (t.new_empty(-(-tokens // like.block_size), *t.shape[1:]) for t in (like.keys, like.rope))
        return NpuCache(latent, latent, rope)

    def adopt_blocks(self, cache: KVCache, blocks: Tensor) -> None:
        if cast(NpuCache, cache).is_nz:
            caches.convert_to_nz(cast(NpuCache, cache), blocks)

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor | None, slots: Tensor) -> None:
        caches.write(cast(NpuCache, cache), keys, values, slots)

    def read_keys(self, cache: KVCache, blocks: Tensor, start: int, end: int) -> Tensor:
        return caches.read_keys(cast(NpuCache, cache), blocks, start, end)

    def paged_attention(
        self,
        query: Tensor,
        cache: KVCache,
        sequences: Sequences,
        scoring: Scoring,
        *,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Partial:
        assert isinstance(cache, NpuCache)
        trusted = self.options.paged_attention and (
            self.options.latent_lse or cache.rope is None or not sequences.visible
        )
        if selected is not None and attention.takes_sparse(query, cache, sequences):
            result = attention.sparse(query, cache, sequences, scoring, selected)
        elif selected is None and trusted and self._attention.takes_paged(query, cache, sequences, scoring):
            result = self._attention.paged(query, cache, sequences, scoring)
        else:
            result = composed.paged_attention(query, cache, sequences, scoring, selected, self.merge)
        return Partial(result.out.to(query.dtype) if out is None else out.copy_(result.out), result.lse)

    def attention(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Partial:
        if self._attention.takes_unpaged(query, values, scoring):
            return self._attention.unpaged(query, keys, values, scoring)
        visible = torch.ones(len(query), len(keys), dtype=torch.bool, device=self.device)
        visible = visible.tril(len(keys) - len(query)) if scoring.causal else visible
        return composed.attend(query[None], keys[None], values[None], visible[None], scoring)

    def merge(self, first: Partial, second: Partial) -> Partial:
        shape = first.out.shape
        if shape[2] % 8 or shape[2] > 512:
            return super().merge(first, second)
        sums = [part.lse.clamp(min=-1e30).flatten() for part in (first, second)]  # two infinities would give NaN
        outs = [part.out.float().reshape(-1, shape[2]) for part in (first, second)]
        out, lse = torch.ops.npu.npu_attention_update(sums, outs, 1)
        return Partial(out.view(shape), lse.masked_fill(lse < -1e29, -torch.inf).view(shape[:2]))

    def prepare_prolog(self, prolog: LatentProlog, prepare: Prepare) -> LatentProlog:
        return prologs.fused(prolog, prepare) or super().prepare_prolog(prolog, prepare)

    def latent_prolog(
        self, hidden: Tensor, positions: Tensor, prolog: LatentProlog, cache: KVCache, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(cache, NpuCache)
        if isinstance(prolog, prologs.FusedProlog):
            return prologs.run(hidden, positions, prolog, cache, slots)
        return prologs.composed(self, hidden, positions, prolog, cache, slots)

    def select_tokens(
        self,
        query: Tensor,
        weights: Tensor,
        cache: KVCache,
        sequences: Sequences,
        out: Tensor,
        scores: Tensor | None = None,
    ) -> None:
        assert isinstance(cache, NpuCache)
        if attention.takes_index(query, sequences, out, scores):
            attention.index(query, weights, cache, sequences, out)
        else:
            composed.select_tokens(query, weights, cache, sequences, out, scores)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """The operator always renormalises sigmoid scores, which is DeepSeek V3's way."""
        size = logits.shape[1] // routing.groups
        if not (routing.sigmoid and routing.renormalize and size > 2 and -(-size // 32) * 32 * routing.groups <= 2048):
            return super().route(logits, routing)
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

    def experts(
        self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: AnyWeight, down: AnyWeight, shared: Tensor | None
    ) -> Tensor:
        out = products.experts(x, weights, ids, gate_up, down)
        return out if shared is None else out + shared
