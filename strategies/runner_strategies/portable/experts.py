"""A mixture of experts."""

import torch
from torch import Tensor

from runner_strategies.operands import ExpertMLP, Routing
from runner_strategies.portable.layers import product
from runner_strategies.weights import Weight

SWIGLU = ExpertMLP()


def route(weights: Tensor, ids: Tensor, logits: Tensor, routing: Routing) -> None:
    """Fills in each token's top experts and their weights, looking only within its best groups."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    bias = routing.bias
    choice = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
    if routing.top_groups < routing.groups:
        group_scores = choice.amax(-1) if bias is None else choice.topk(2).values.sum(-1)
        dropped = group_scores.topk(routing.groups - routing.top_groups, largest=False).indices
        choice = choice.scatter(1, dropped[..., None].expand(-1, -1, choice.shape[2]), -torch.inf)
    ids.copy_(choice.flatten(1).topk(routing.top_k).indices)
    chosen = scores.gather(1, ids)
    if routing.renormalize:
        chosen = chosen / (chosen.sum(-1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        chosen = chosen * routing.expert_scales[ids]
    weights.copy_(routing.scale * chosen)
    if routing.local_ids is not None:
        ids.copy_(routing.local_ids[ids])


def _expert(x: Tensor, gate_up: Weight, down: Weight, mlp: ExpertMLP, expert: int, dtype: torch.dtype) -> Tensor:
    first, second = (None if bias is None else bias[expert] for bias in (mlp.gate_up_bias, mlp.down_bias))
    return product(mlp.between_products(product(x, gate_up, expert, dtype, first)), down, expert, dtype, second)


def experts_on_host(
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Weight,
    down: Weight,
    shared: Tensor | None,
    mlp: ExpertMLP = SWIGLU,
) -> None:
    """Runs each expert on the tokens that chose it, in float32."""
    total = torch.zeros_like(x, dtype=torch.float32) if shared is None else shared.float().clone()
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        total[tokens] += _expert(x[tokens], gate_up, down, mlp, expert, torch.float32) * weights[tokens, choices, None]
    out.copy_(total)


def experts_static(
    out: Tensor,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Weight,
    down: Weight,
    shared: Tensor | None,
    mlp: ExpertMLP = SWIGLU,
) -> None:
    """Runs every expert on every token, in the type of `x`. An expert that was not chosen has a weight of 0."""
    total = torch.zeros_like(x, dtype=torch.float32) if shared is None else shared.float().clone()
    for expert in range(len(gate_up.values)):
        weight = torch.where(ids == expert, weights, 0).sum(1, keepdim=True)
        total += _expert(x, gate_up, down, mlp, expert, x.dtype) * weight
    out.copy_(total)
