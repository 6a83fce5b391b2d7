"""The `sfa` plugin. It builds on `mla`, and `layer` adds the indexer."""

from attrs import frozen

from runner_plugins.attention.mla.metadata import MLAMetadata
from runner_plugins.attention.mla.weights import prepare_weights
from runner_plugins.attention.sfa.layer import Indexer, SFALayer
from runner_strategies import Attention, CacheLayer, LatentSite, ModelTraits, Prepare, Sequences, hookimpl, skippable


@frozen
class SFAOptions:
    fused_prolog: bool = True


class SFA(Attention):
    """DeepSeek's sparse attention: latent attention over the tokens that an indexer selects."""

    Options = SFAOptions
    vllm_adapter = "runner_plugins.attention.sfa.vllm_adapter"

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        count = not model.expands_latents and model.config.get("index_topk")
        return f"{model.architecture} has an indexer that selects {count} tokens" if count else None

    @hookimpl
    @skippable
    def build_metadata(self, sequences: Sequences) -> MLAMetadata:
        """Prefill is absorbed too. Each token selects different keys, so expanding them would gain nothing."""
        return MLAMetadata(sequences)

    def make_layers(self, site: LatentSite, prepare: Prepare) -> list[CacheLayer]:
        assert site.selection is not None
        weights = prepare_weights(site, self.backend, prepare, fused=self.options.fused_prolog, expands=False)
        layer = SFALayer(site, self.backend, weights, fused=self.options.fused_prolog)
        layer.selection = site.selection
        layer.indexer = None if site.indexer is None else Indexer(site.indexer, self.backend, prepare)
        return layer.caches if layer.indexer is None else [*layer.caches, layer.indexer]
