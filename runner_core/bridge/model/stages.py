"""Adapts vLLM's `IntermediateTensors` to the single tensor that the core passes between pipeline stages."""

from typing import Any

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors

from runner_strategies import Group
from runner_strategies.loading import AUXILIARY


class Stage:
    """Calls one pipeline stage of a vLLM model.

    vLLM's stages exchange named tensors. They are concatenated here along their width, in the order of their names.
    Auxiliary hidden states from earlier stages, which Eagle 3 needs, are carried on to the last stage.
    """

    def __init__(self, module: Any, group: Group, dtype: torch.dtype, device: torch.device) -> None:
        self._module = module
        self._widths: dict[str, int] = {}
        self._shapes: dict[str, torch.Size] = {}  # of a token's part; Gemma 4's inputs for each layer have two axes
        self.hidden_input: Tensor | None = None
        if group.rank:
            expected = module.make_empty_intermediate_tensors(0, dtype, device).tensors
            self._shapes = {name: expected[name].shape[1:] for name in sorted(expected)}
            self._widths = {name: shape.numel() for name, shape in self._shapes.items()}
            self.hidden_input = torch.zeros(0, sum(self._widths.values()), dtype=dtype, device=device)

    def __call__(self, token_ids: Tensor | None, positions: Tensor, hidden: Tensor | None, **keywords: Tensor) -> Any:
        received: dict[str, Tensor] = {}
        if hidden is not None:
            parts = zip(self._shapes.items(), hidden.split([*self._widths.values()], 1), strict=True)
            received = {name: part.view(len(part), *shape) for (name, shape), part in parts}
        earlier_aux = {name: tensor for name, tensor in received.items() if name.startswith(AUXILIARY)}
        if received:
            result = self._module(None, positions, IntermediateTensors(received), **keywords)
        else:
            result = self._module(token_ids, positions, None, **keywords)
        if isinstance(result, IntermediateTensors):
            tensors = earlier_aux | result.tensors
            return torch.cat([tensors[name].flatten(1) for name in sorted(tensors)], dim=1)
        if not earlier_aux:
            return result
        final_hidden, local_aux = result
        return final_hidden, [*earlier_aux.values(), *local_aux]
