"""The choice of each token's experts, in one launch. Ids are int32."""

import torch
from torch import Tensor
from vllm import _custom_ops as ops

from runner_strategies import Backend, Routing

WARP = 32  # `grouped_topk` gives each group and each chosen expert a thread of one warp


def add_kernels(backend: Backend) -> None:
    """These run on every GPU. Groups without a bias have no kernel in vLLM."""
    backend.add_kernel(Backend.route, _top_k, when=_takes_top_k, honours=["expert_scales"])
    backend.add_kernel(Backend.route, _grouped_top_k, when=_takes_groups)


def _on_this_rank(ids: Tensor, routing: Routing) -> Tensor:
    return ids if routing.local_ids is None else routing.local_ids[ids]


def _takes_top_k(logits: Tensor, routing: Routing) -> bool:
    return len(logits) > 0 and routing.top_groups >= routing.groups


def _top_k(backend: Backend, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    weights, ids, unused = (
        backend.empty(len(logits), routing.top_k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)
    )
    operands = weights, ids, unused, logits.contiguous(), routing.renormalize, routing.bias
    if routing.sigmoid:
        ops.topk_sigmoid(*operands, float(routing.scale))
    else:
        ops.topk_softmax(*operands)
        if routing.scale != 1:
            weights *= routing.scale
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[ids]
    return weights, _on_this_rank(ids, routing)


def _takes_groups(logits: Tensor, routing: Routing) -> bool:
    group_size = logits.shape[1] // routing.groups
    return (
        len(logits) > 0
        and routing.bias is not None
        and routing.top_groups < routing.groups <= WARP
        and routing.top_k <= min(WARP, routing.top_groups * group_size)
        and group_size >= 2
    )


def _grouped_top_k(backend: Backend, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    assert routing.bias is not None
    weights, ids = ops.grouped_topk(
        logits.contiguous() if routing.sigmoid else logits.softmax(-1),
        num_expert_group=routing.groups,
        topk_group=routing.top_groups,
        topk=routing.top_k,
        renormalize=routing.renormalize,
        routed_scaling_factor=float(routing.scale),
        bias=routing.bias,
        scoring_func=int(routing.sigmoid),  # 1 applies the sigmoid, and 0 takes the scores as they are
    )
    return weights, _on_this_rank(ids, routing)
