"""A mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_strategies import Weight


def route(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    local_ids: Tensor | None,
    sigmoid: bool,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> None:
    scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    choice = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    if top_groups < groups:
        group_scores = choice.amax(-1) if bias is None else choice.topk(2).values.sum(-1)
        dropped = group_scores.topk(groups - top_groups, largest=False).indices
        choice = choice.scatter(1, dropped[..., None].expand(-1, -1, choice.shape[2]), -torch.inf)
    ids.copy_(choice.flatten(1).topk(ids.shape[1]).indices)
    chosen = scores.gather(1, ids)
    weights.copy_(scale * (chosen / (chosen.sum(-1, keepdim=True) + 1e-20) if renormalize else chosen))
    if local_ids is not None:
        ids.copy_(local_ids[ids])


def experts(
    out: Tensor, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Weight, down: Weight, shared: Tensor | None
) -> None:
    total = torch.zeros(x.shape) if shared is None else shared.float().clone()
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        gate, up = F.linear(x[tokens].float(), gate_up.dequantized(expert)).chunk(2, dim=-1)
        total[tokens] += F.linear(F.silu(gate) * up, down.dequantized(expert)) * weights[tokens, choices, None]
    out.copy_(total)
