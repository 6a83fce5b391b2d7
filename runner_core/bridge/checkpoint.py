"""Loading a checkpoint, and noticing the tensors that it lacks.

vLLM's own check passes over linear layers and experts, and over one missing part of a fused weight.
So every row is marked before loading, and a mark that outlives it is a missing tensor.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model_loader

from runner_strategies import Refusal

MARKED_COLUMNS = 16
LISTED = 5


def _marks(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    optional = {scale for layer in model.modules() if isinstance(layer, Attention) for scale in layer.parameters()}
    for name, parameter in model.named_parameters():
        if (
            parameter not in optional
            and not parameter.is_meta
            and (parameter.is_floating_point() or parameter.dtype == torch.int8)
        ):
            yield name, parameter.data[..., :MARKED_COLUMNS] if parameter.dim() > 1 else parameter.data.view(-1, 1)


def load_marked(config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> nn.Module:
    loader = get_model_loader(config.load_config)

    class Marking(type(loader)):  # type: ignore[misc]
        def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
            for _, marks in _marks(model):
                marks.fill_(torch.nan if marks.is_floating_point() else -128)
            try:
                super().load_weights(model, model_config)
            except (AssertionError, KeyError) as error:  # how vLLM meets a wrong shape or a stray tensor
                cause = str(error) or "a tensor has another shape"
                raise Refusal(f"the weights of {model_config.model} do not fit its config.json: {cause}") from error

    if config.load_config.load_format != "dummy":
        loader = Marking(config.load_config)
    model: nn.Module = loader.load_model(vllm_config=config, model_config=model_config, prefix=prefix)
    return model


def refuse_missing(model: nn.Module, checkpoint: str) -> None:
    missing = []
    for name, marks in _marks(model):
        rows = (marks.float().isnan() if marks.is_floating_point() else marks == -128).all(-1)
        if rows.any():
            missing.append(name if rows.all() else f"{name} (from index {rows.nonzero()[0].tolist()})")
    if missing:
        more = f" and {len(missing) - LISTED} more" if len(missing) > LISTED else ""
        raise Refusal(f"the checkpoint {checkpoint} lacks tensors for {', '.join(missing[:LISTED])}{more}")
