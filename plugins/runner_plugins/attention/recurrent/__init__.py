"""Recurrent layers, which keep a state of fixed size for each request in place of keys and values.

The runner says in `Sequences.states` where each state is read and written. So these plugins need no line about chunks,
prefix hits, transfers or rejected drafts.
"""

from typing import ClassVar

from runner_plugins.attention.recurrent.layers import ConvLayer, DeltaLayer, StateSpaceLayer
from runner_strategies import Attention, CacheLayer, ModelTraits, Prepare, Sequences, StateSite, StateSlots, hookimpl


class Recurrent(Attention):
    vllm_adapter = "runner_plugins.attention.recurrent.vllm_adapter"
    prefills_alike_in_graphs = True
    layer: ClassVar[type[ConvLayer]]
    kind: ClassVar[str]  # of its layers, in words
    config_keys: ClassVar[tuple[str, ...]]  # a model with its layers has one of these

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "recurrent_layers"

    @hookimpl
    def serves_states(self, model: ModelTraits) -> str | None:
        has_layers = any(model.config.get(key) for key in self.config_keys)
        return f"{model.architecture} has {self.kind} layers" if has_layers else None

    @hookimpl
    def build_metadata(self, sequences: Sequences) -> StateSlots | None:
        return sequences.states

    def make_layers(self, site: StateSite, prepare: Prepare) -> list[CacheLayer]:
        return [self.layer(site, self.backend)]


class GDN(Recurrent):
    """The gated delta net of Qwen3-Next, Qwen3.5 and OLMo Hybrid."""

    layer, kind, config_keys = DeltaLayer, "gated delta net", ("linear_num_value_heads",)


class KDA(Recurrent):
    """Kimi's delta attention: the gated delta rule with a decay for each channel."""

    layer, kind, config_keys = DeltaLayer, "Kimi delta attention", ("linear_attn_config", "linear_num_heads")


class Mamba2(Recurrent):
    """The state-space layers of Mamba2, Nemotron-H, Granite 4, Falcon-H1 and Zamba2."""

    layer, kind, config_keys = StateSpaceLayer, "Mamba2", ("mamba_d_state", "ssm_state_size", "state_size")


class ShortConv(Recurrent):
    """LFM2's gated short convolutions."""

    layer, kind, config_keys = ConvLayer, "short convolution", ("conv_L_cache",)
