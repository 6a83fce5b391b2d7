"""What the worker offers a plugin's `vllm_adapter` while a model loads."""

from collections.abc import Callable
from typing import Protocol

from attrs import frozen
from torch import Tensor, nn

from runner_strategies.operands import Norm, Rotary
from runner_strategies.weights import AnyWeight, Weight

# A pipeline passes intermediate tensors whose names begin with this on to its last stage, for a draft head.
AUXILIARY = "aux_hidden_states"


class Loader(Protocol):
    """Reads operands out of vLLM's layers."""

    def take_weight(self, layer: nn.Module) -> Weight:
        """A linear layer's weight. The layer gives it up, so it is freed unless the caller keeps it."""

    def prepare(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight:
        """The weight packed or not, as the profile's packing policy says."""

    def norm(self, layer: nn.Module) -> Norm: ...

    def rotary(self, layer: nn.Module) -> Rotary: ...


@frozen(eq=False)
class DraftModule:
    """What a proposer's adapter loaded."""

    module: nn.Module
    # For a head: what it continues from, given the target's last and auxiliary hidden states.
    features: Callable[[Tensor, list[Tensor]], Tensor] | None = None
