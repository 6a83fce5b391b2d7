"""Noticing tensors that a checkpoint lacks.

vLLM's own check passes over linear layers and experts, and over one missing part of a fused weight.
So every row is marked as its parameter is made, and a mark that outlives loading is a missing tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.model_executor.layers.attention import Attention

from runner_strategies import Refusal

MARKED_COLUMNS = 16
LISTED = 5


def _marks(parameter: Tensor) -> Tensor | None:
    if (
        parameter.is_meta
        or not parameter.numel()
        or not (parameter.is_floating_point() or parameter.dtype == torch.int8)
    ):
        return None
    return parameter.data[..., :MARKED_COLUMNS] if parameter.dim() > 1 else parameter.data.view(-1, 1)


@contextmanager
def marking_parameters() -> Iterator[None]:
    def mark(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if isinstance(module, Attention) or hasattr(parameter, "marked") or name in module._parameters:
            return
        if (marks := _marks(parameter)) is not None:
            marks.fill_(torch.nan if marks.is_floating_point() else -128)
            parameter.marked = True  # type: ignore[attr-defined]

    with register_module_parameter_registration_hook(mark):
        yield


def refuse_missing(model: nn.Module, checkpoint: str) -> None:
    missing = []
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "marked") and (marks := _marks(parameter)) is not None:
            rows = (marks.float().isnan() if marks.is_floating_point() else marks == -128).all(-1)
            if rows.all():
                missing.append(name)
            elif rows.any():
                missing.append(f"{name} (from index {rows.nonzero()[0].tolist()})")
    if missing:
        more = f" and {len(missing) - LISTED} more" if len(missing) > LISTED else ""
        raise Refusal(f"the checkpoint {checkpoint} lacks tensors for {', '.join(missing[:LISTED])}{more}")
