"""Weight formats: how a quantised checkpoint stores its linear layers and experts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from runner_strategies.plugin import Plugin
from runner_strategies.weights import Weight


@frozen
class StoredTensor:
    """One of the tensors that a checkpoint stores for a matrix of [outputs, inputs].

    Its shape follows from how much of the matrix one element covers. That also says how ranks divide it.
    For example, `inputs=2` describes two 4-bit values in a byte, and `inputs=None` a scale for each output channel.
    """

    dtype: torch.dtype
    """The type to hold it in. Stored values are converted to this."""
    outputs: int | None = 1
    """How many outputs one element covers, or None for all. All outputs implies all inputs."""
    inputs: int | None = 1
    """How many inputs one element covers, or None for all."""


@frozen(eq=False)
class WeightScheme:
    """How one layer's weight is stored, and how to read it."""

    tensors: Mapping[str, StoredTensor]
    """By the last part of their names in the checkpoint, such as `weight` and `weight_scale`.

    For experts, vLLM needs `weight` in the name of the values, and `scale` or `zero` in the others.
    """
    read: Callable[[Mapping[str, Tensor]], Weight]
    """Makes a `Weight` of this rank's part of those tensors, each [matrices, rows, columns].

    Fused layers such as `qkv_proj` come joined along the rows. A tensor with one element for the whole matrix comes
    repeated for each output, as the parts of a fused layer have different ones.
    """
    ignored: tuple[str, ...] = ()
    """The names of other tensors that the checkpoint may have for the layer, and that are not read."""


class WeightFormat(Plugin):
    """Reads checkpoints of one `quant_method`. It is turned on by a checkpoint that needs it.

    Its entry point goes in the group `runner_core.formats`, under the name that `config.json` gives as `quant_method`.
    `settings` is the `quantization_config` of that file.
    """

    role = "format"

    @classmethod
    def scheme(cls, settings: Mapping[str, Any], layer: str) -> WeightScheme | None:
        """How a linear layer is stored, or None if it is not quantised. Raises `Refusal` for what it cannot read.

        `layer` is the name in the checkpoint, such as `model.layers.0.self_attn.q_proj`. A layer's first expert
        stands for all. A format whose adapter has a `QuantizationConfig` of vLLM's does not need this method.
        """
        raise NotImplementedError(f"{cls.__name__} needs a scheme method, or a vllm_adapter with FormatConfig")

    @classmethod
    def block_size(cls, settings: Mapping[str, Any]) -> int:
        """How many neighbouring rows or columns share a scale. Start-up refuses a layout that would split them."""
        return 1
