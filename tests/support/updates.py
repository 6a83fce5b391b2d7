"""New weights for an engine that is running."""

import torch

from support.quantized import rewritten

SLEEP = {"enable_sleep_mode": True}


def perturbed(checkpoint):
    """Every tensor changes, as in a step of training. Equal tensors stay equal."""

    def change(tensors):
        for tensor in tensors.values():
            tensor.mul_(1 + 0.2 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(5)))

    return rewritten(checkpoint, change)


def reload(e, **source):
    e.llm.collective_rpc("reload_weights", kwargs=source)
