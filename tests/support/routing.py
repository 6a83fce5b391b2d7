"""The experts that transformers' routers choose."""

from contextlib import ExitStack
from functools import partial

import torch

from support.oracle import reference_model


@torch.no_grad()
def _chosen_experts(model, text):
    """By layer, [tokens, top_k]."""
    chosen = {}

    def note(index, _, arguments):
        chosen[index] = arguments[1]

    with ExitStack() as stack:
        for index, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                stack.enter_context(layer.mlp.experts.register_forward_pre_hook(partial(note, index)))
        model(torch.tensor([text]), use_cache=False)
    assert chosen
    return chosen


def assert_routed_alike(checkpoint, outputs, first=0):
    """The last token of an answer goes through no layer."""
    for output in outputs:
        text = [*output.prompt_token_ids, *output.outputs[0].token_ids][:-1]
        returned = torch.tensor(output.outputs[0].routed_experts.astype(int))
        for index, ids in _chosen_experts(reference_model(checkpoint), text).items():
            assert returned[:, index].sort().values.tolist() == ids[first:].sort().values.tolist()
