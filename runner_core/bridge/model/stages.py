"""A pipeline stage's model takes and gives named tensors. The core carries them side by side in one."""

from typing import Any

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors

from runner_strategies import Group
from runner_strategies.loading import AUXILIARY


class Stage:
    def __init__(self, module: Any, group: Group, dtype: torch.dtype, device: torch.device) -> None:
        self._module = module
        self._widths: dict[str, int] = {}
        self.hidden_input: Tensor | None = None
        if group.rank:
            expected = module.make_empty_intermediate_tensors(0, dtype, device).tensors
            self._widths = {name: expected[name].shape[1] for name in sorted(expected)}
            self.hidden_input = torch.zeros(0, sum(self._widths.values()), dtype=dtype, device=device)

    def __call__(self, token_ids: Tensor, positions: Tensor, hidden: Tensor | None) -> Any:
        given = (
            {} if hidden is None else dict(zip(self._widths, hidden.split([*self._widths.values()], 1), strict=True))
        )
        passing = {name: tensor for name, tensor in given.items() if name.startswith(AUXILIARY)}
        result = self._module(None if given else token_ids, positions, IntermediateTensors(given) if given else None)
        if isinstance(result, IntermediateTensors):
            tensors = passing | result.tensors
            return torch.cat([tensors[name] for name in sorted(tensors)], dim=1)
        if not passing:
            return result
        last, own = result
        return last, [*passing.values(), *own]
