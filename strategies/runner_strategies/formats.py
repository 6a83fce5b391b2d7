"""Weight formats: how a quantised checkpoint stores its linear layers and experts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from attrs import field, frozen
from torch import Tensor

from runner_strategies.errors import Refusal
from runner_strategies.plugin import Plugin
from runner_strategies.weights import Weight


@frozen
class StoredTensor:
    """One of the tensors that a checkpoint stores for a matrix of [outputs, inputs].

    Its shape follows from how much of the matrix one element covers. That also says how ranks divide it.
    For example, `inputs=2` describes two 4-bit values in a byte, and `inputs=None` a scale for each output channel.
    """

    dtype: torch.dtype
    """The type to hold it in. A checkpoint may have another wide float type, or integers that fit."""
    outputs: int | None = 1
    """How many outputs one element covers, or None for all. All outputs implies all inputs."""
    inputs: int | None = 1
    """How many inputs one element covers, or None for all."""
    repeatable: bool = field(default=False, kw_only=True)
    """Whether an element applies to all that it covers, as a scale or a zero point does.

    If ranks or the parts of a fused layer cut its blocks, it is repeated for smaller ones, and `Weight.block` is
    corrected after `read`. Otherwise such a layout is refused.
    """
    keeps_type: bool = field(default=False, kw_only=True)
    """Whether it takes the checkpoint's type of float instead of `dtype`, so that it neither grows nor is rounded."""


Converter = Callable[[Tensor, tuple[int, int]], Mapping[str, Tensor]]
"""Takes a tensor of one whole matrix, and that matrix's outputs and inputs. Returns the tensors that it fills."""


@frozen(eq=False)
class WeightScheme:
    """How one layer's weight is stored, and how to read it."""

    tensors: Mapping[str, StoredTensor]
    """By the last part of their names in the checkpoint, such as `weight` and `weight_scale`."""
    read: Callable[[Mapping[str, Tensor]], Weight]
    """Makes a `Weight` of this rank's part of those tensors, each [matrices, rows, columns].

    Fused layers such as `qkv_proj` come joined along the rows. A tensor with one element for the whole matrix comes
    repeated for each output, as the parts of a fused layer have different ones.
    """
    ignored: tuple[str, ...] = ()
    """The names of other tensors that the checkpoint may have for the layer, and that are not read."""
    converters: Mapping[str, Converter] = field(factory=dict, kw_only=True)
    """For each tensor that the checkpoint stores in another form than `tensors` describes, by its name.

    A converter runs before ranks divide the tensor. It raises `ValueError` for one that it cannot read.
    """
    whole: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of a linear layer's tensors of any shape, which every rank gets whole, in float32.

    The parts of a fused layer must have equal ones. They are empty while memory is planned.
    """
    bias: Callable[[Mapping[str, Tensor]], Tensor | None] | None = field(default=None, kw_only=True)
    """For a format that folds a bias into its other tensors: takes what `read` does, and gives it as [outputs]."""
    rounding: object = field(default=None, kw_only=True)
    """Any value that tells how `read` has inputs rounded, where `tensors` does not. Fused parts must agree on it."""


def stored_names(layer: str, fused: Mapping[str, Sequence[str]], *, is_experts: bool = False) -> list[str]:
    """The checkpoint's names for one of vLLM's layers. `fused` is the config's `packed_modules_mapping`.

    A layer's first expert stands for all.
    """
    if is_experts:
        return [f"{layer}.0.{name}_proj" for name in ("gate", "up", "down")]
    parent, dot, last = layer.rpartition(".")
    return [parent + dot + name for name in fused.get(last, [last])]


def common_scheme(schemes: Mapping[str, WeightScheme | None]) -> WeightScheme | None:
    """The one scheme of the matrices that vLLM fuses, given by name. Raises `Refusal` if they differ."""
    first, *others = schemes.values()
    names = " and ".join(schemes)
    if any((other and other.tensors) != (first and first.tensors) for other in others):
        raise Refusal(f"{names} are loaded as one layer, but the checkpoint stores them differently")
    if any((other and other.rounding) != (first and first.rounding) for other in others):
        raise Refusal(f"{names} are loaded as one layer, but the checkpoint rounds their inputs differently")
    return first


class WeightFormat(Plugin):
    """Reads checkpoints of one `quant_method`. It is turned on by a checkpoint that needs it.

    Its entry point goes in the group `runner_core.formats`, under the name that `config.json` gives as `quant_method`,
    or the one to which vLLM changes that. `settings` is the `quantization_config` of that file. If the settings have a
    file of their own, a second entry point in `runner_core.format_files` has that file's name.
    """

    role = "format"
    quantizes_tables: ClassVar[bool] = False
    """Whether it is also asked for the schemes of embeddings and of the output layer."""
    side_tensors: ClassVar[str | None] = None
    """A regular expression for the names of tensors that belong to no weight, such as a cache's scales.

    vLLM never sees them. The plugin gets them in `CacheSite.tensors` and in its adapter's `adapt_draft`.
    """

    @classmethod
    def settings_to_quantize(cls, options: Any) -> Mapping[str, Any] | None:
        """The settings under which its schemes quantise a 16-bit checkpoint while it loads, or None if they cannot."""
        return None

    @classmethod
    def scheme(cls, settings: Mapping[str, Any], layer: str) -> WeightScheme | None:
        """How a linear layer is stored, or None if it is not quantised. Raises `Refusal` for what it cannot read.

        `layer` is the name in the checkpoint, such as `model.layers.0.self_attn.q_proj`. A layer's first expert
        stands for all. A format whose adapter has a `QuantizationConfig` of vLLM's does not need this method.
        """
        raise NotImplementedError(f"{cls.__name__} needs a scheme method, or a vllm_adapter with FormatConfig")

    @classmethod
    def block_size(cls, settings: Mapping[str, Any]) -> int:
        """How many rows or columns share a scale that is not `repeatable`. A layout that splits them is refused."""
        return 1
