"""A plugin's `vllm_adapter`, and what the worker offers it while a model loads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from attrs import frozen
from torch import Tensor, nn

from runner_strategies.attention import CacheLayer
from runner_strategies.cache_formats import CacheFormat
from runner_strategies.experts import Dispatcher, ExpertSite
from runner_strategies.operands import Norm, Rotary
from runner_strategies.weights import AnyWeight, Weight
from runner_strategies.worker import WorkerAccess, WorkerExtension

AUXILIARY = "aux_hidden_states"
"""A pipeline passes intermediate tensors whose names begin with this on to its last stage, for a draft head."""


class Loader(Protocol):
    """Reads operands out of vLLM's layers."""

    def take_weight(self, layer: nn.Module, name: str = "weight") -> Weight:
        """The weight of a linear layer or embedding, in any format. For experts, `name` is `w13_weight` or `w2_weight`.

        The layer gives its tensors up, so they are freed unless the caller keeps them. The weight's `origin` says
        which they were.
        """

    def prepare(self, weight: Weight, *, always_pack: bool = False) -> AnyWeight:
        """The weight packed or not, as the profile's packing policy says."""

    def shared_weight(self, layer: nn.Module) -> AnyWeight | None:
        """`take_weight` and then `prepare`, done once for all callers and for layers with tied weights.

        It is None if a plugin has taken the weight for itself.
        """

    def needs_all_inputs(self, layer: nn.Module) -> bool:
        """Whether the weight that was taken from a row-parallel layer transforms the inputs of all ranks together."""

    def cache_format(
        self, name: str, key_size: int, value_size: int, *, heads: int = 1, is_latent: bool = False
    ) -> CacheFormat | None:
        """How the cache of this name is to be stored, or None for the model's type. See `CacheSite` for the sizes.

        `heads` counts the KV heads on this rank. The layer that uses the answer must keep it as its `cache_format`.
        """

    def expert_slots(self, experts: int) -> int | None:
        """The plugins' answer to the hook of this name, for the model that is being converted."""

    def dispatcher(self, site: ExpertSite) -> Dispatcher | None:
        """How tokens reach a layer's experts, or None if they stay on this rank and no plugin steps in."""

    def is_norm(self, layer: nn.Module) -> bool:
        """Whether `Backend.normalize` with `norm(layer)` does all that the layer does."""

    def norm(self, layer: nn.Module) -> Norm:
        """The operands of an RMS norm or a layer norm."""

    def is_rotary(self, layer: nn.Module) -> bool:
        """Whether `Backend.rotate` with `rotary(layer)` does all that the layer does."""

    def rotary(self, layer: nn.Module) -> Rotary:
        """The table of a rotary position embedding."""

    def convert(self, layer: nn.Module) -> nn.Module:
        """What the first plugin to take the layer makes of it, or else the layer with its children converted."""

    def convert_children(self, layer: nn.Module) -> None:
        """Replaces each of the layer's children by its `convert`."""


@frozen(eq=False)
class DraftPass:
    """One way to run a draft model. Each gets its own graphs, and all share the model's weights and KV cache."""

    forward: Callable[..., Tensor | tuple[Tensor, Tensor]]
    """Takes token ids, positions and, with a `hidden_input`, hidden states.

    It returns the final hidden states, or those and the features for the next pass.
    """
    hidden_input: Tensor | None = None
    """[0, width] It gives the width and type of `Batch.hidden`, if the pass takes that."""
    logits: Callable[[Tensor], Tensor] | None = None
    """Turns its hidden states into logits. None stands for the module's `compute_logits`."""
    query_len: int | None = None
    """The length of every query, if the pass only ever decodes. It then gets graphs for just that length."""


@frozen(eq=False)
class DraftModule:
    """What a proposer's adapter loaded."""

    module: nn.Module
    """vLLM's draft model."""
    features: Callable[[Tensor, list[Tensor]], Tensor] | None = None
    """For a head: makes its hidden input from the target's last hidden states and its auxiliary ones."""
    passes: Sequence[DraftPass] = ()
    """If there are any, they replace the module's own forward pass, and become the proposer's `drafters`."""


class VllmAdapter(Protocol):
    """The functions that a plugin's `vllm_adapter` module may define, in the order of their calls.

    All are optional. They are called with keywords, and should accept others. `config` is the `VllmConfig`.
    """

    def register(self, config: Any, backend: Any, plugin: Any = None) -> None:
        """Registers things with vLLM, or reads its settings, before the model is built.

        A backend may have this too. It may be called again.
        """

    def adapt_target(self, plugin: Any, target: nn.Module, config: Any) -> None:
        """For a feature: looks at the loaded target or adjusts it, before any of its layers is converted."""

    def prepare_target(self, plugin: Any, target: nn.Module, config: Any) -> None:
        """For a proposer: adjusts the loaded target, on every pipeline stage."""

    def load_draft(self, plugin: Any, target: nn.Module, config: Any, load: Callable[..., nn.Module]) -> DraftModule:
        """For a proposer: loads the draft model on the last stage, with `load(config, model_config, prefix="")`."""

    def adapt_draft(
        self, plugin: Any, draft: DraftModule, target: nn.Module, tensors: Mapping[str, Tensor], config: Any
    ) -> DraftModule:
        """For the target's format, and then each feature: adjusts a loaded drafter.

        `tensors` are the target's side tensors.
        """

    def attach(self, plugin: Any, model: nn.Module, loader: Loader, config: Any) -> Sequence[CacheLayer]:
        """For an attention plugin: puts its layers into the model, and returns them.

        If several plugins share the model, `model` is a list of only this plugin's decoder layers.
        """

    def convert_layer(self, plugin: Any, name: str, layer: nn.Module, loader: Loader, config: Any) -> nn.Module | None:
        """The module to run in place of a loaded one, or None to leave it to the next plugin.

        It is called for each module of the target and the draft model, from the outside in. Plugins are asked in the
        profile's order. The children of a module that a plugin takes are not visited, unless it asks the loader to.
        """

    def extend_worker(self, plugin: Any, worker: WorkerAccess, config: Any) -> WorkerExtension | None:
        """For a feature that needs requests' own data, or answers calls to the worker. The models have loaded."""

    def warm_up(self, backend: Any, config: Any, weights: Sequence[AnyWeight]) -> None:
        """Compiles what would otherwise compile while serving. It is called just before the graphs are captured.

        A backend may have this too. `weights` are those of the target and the draft model.
        """
