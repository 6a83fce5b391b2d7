"""Fitting a draft head to a target whose hidden states QuaRot has rotated. The added layers are converted later."""

from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn

from runner_strategies import DraftModule, Refusal


def _linear(matrix: Tensor, like: Tensor) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(matrix.to(like.device, like.dtype), requires_grad=False)
    return layer


def rotate_mtp_input(draft: DraftModule, rotation: Tensor) -> DraftModule:
    """The checkpoint's own MTP layer expects the hidden state times `rot.weight`, in every pass."""
    head: Any = draft.module
    for layer in head.model.layers.values():
        layer.hnorm = nn.Sequential(_linear(rotation, layer.hnorm.weight), layer.hnorm)
    return draft


def unrotate_for_head(draft: DraftModule, target: Any, rotation: Tensor) -> DraftModule:
    """A head that was trained on the original model gets that model's layer outputs and embeddings back."""
    head: Any = draft.module
    if head.lm_head is target.lm_head:
        raise Refusal("QuaRot has folded the target's last norm into its output layer, so a head needs one of its own")
    features = draft.features
    assert features is not None
    head.unrotate = _linear(rotation, head.model.norm.weight)  # the target's states are the original's times `rotation`
    if head.model.embed_tokens is target.model.embed_tokens:
        head.model.embed_tokens = nn.Sequential(target.model.embed_tokens, head.unrotate)

    def unrotated(hidden: Tensor, layers: list[Tensor]) -> Tensor:
        return features(hidden, list(head.unrotate(torch.stack(layers))))

    return evolve(draft, features=unrotated)
