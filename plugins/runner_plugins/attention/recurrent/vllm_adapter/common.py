"""What the forward passes of all recurrent layers share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from runner_strategies import Attention, Convolution, Refusal, StateSite


class Forward:
    """Stands in for the `forward` of one of vLLM's layers. It is no module, so the layer keeps its children."""

    site: StateSite
    layer: Any  # the plugin's

    def __init__(self, module: Any, plugin: Attention, model_config: Any) -> None:
        self.module = module
        self.backend = plugin.backend

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def site_fields(self, conv: Any, activation: str | None) -> dict[str, Any]:
        """Those of `StateSite`, from the linear layer in which vLLM keeps the convolution's filters."""
        if activation not in (None, "silu", "swish"):
            raise Refusal(f"the convolution of {self.module.prefix} ends in {activation}, and only SiLU is supported")
        filters = conv.weight.data.flatten(1).T.float().contiguous()
        if len(filters) < 2:
            raise Refusal(f"the convolution of {self.module.prefix} is one token wide, so it has no window to keep")
        bias = None if conv.bias is None else conv.bias.data.float()
        return {
            "name": self.module.prefix,
            "conv": Convolution(filters, bias, silu=activation is not None),
            "lay_out": _laying_out(self.module, len(filters) - 1),
        }


def _laying_out(module: Any, window: int) -> Callable[[Tensor], tuple[Tensor, ...]]:
    def lay_out(pages: Tensor) -> tuple[Tensor, ...]:
        module.bind_kv_cache(pages)
        windows, *states = module.kv_cache
        # vLLM's window has room for drafts too. We keep a window in each draft's own block instead.
        return (windows.mT if is_conv_state_dim_first() else windows)[:, :window], *states

    return lay_out
