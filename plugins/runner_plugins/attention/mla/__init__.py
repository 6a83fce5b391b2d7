"""The `mla` plugin. `metadata` divides a batch, `layer` attends, and `weights` prepares what it reads."""

import os

from attrs import evolve, field, frozen, validators

from runner_plugins.attention.mla.layer import MLALayer
from runner_plugins.attention.mla.metadata import MLAMetadata, prefill_part
from runner_plugins.attention.mla.weights import prepare_weights
from runner_strategies import (
    Attention,
    Backend,
    Batch,
    CacheLayer,
    EngineTraits,
    LatentSite,
    ModelTraits,
    Prepare,
    Refusal,
    Sequences,
    hookimpl,
    skippable,
)

WORKSPACE_VARIABLE = "VLLM_MLA_CHUNKED_PREFILL_WORKSPACE_SIZE"
LARGEST_AUTOMATIC_WORKSPACE = 64 * 1024


@frozen
class MLAOptions:
    # Cached tokens that prefill expands at a time; 0 is automatic.
    workspace_tokens: int | None = field(default=None, validator=validators.optional(validators.ge(0)))
    fused_prolog: bool = True


def _workspace_from_environment() -> int:
    text = os.environ.get(WORKSPACE_VARIABLE, "").strip() or "0"
    if not text.isdecimal():
        raise Refusal(f"{WORKSPACE_VARIABLE} must be a whole number of tokens, 0 or more, not {text!r}")
    return int(text)


def workspace_tokens(asked: int | None, engine: EngineTraits) -> int:
    """How many cached tokens prefill expands at a time. It is a whole number of blocks on every rank."""
    unit = engine.block_size * engine.layout.decode_context
    if tokens := _workspace_from_environment() if asked is None else asked:
        return -(-max(tokens, engine.max_requests * engine.block_size) // unit) * unit
    return min(-(-engine.max_model_len // unit), LARGEST_AUTOMATIC_WORKSPACE // unit) * unit


def _sizes(model: ModelTraits) -> list[int]:
    keys = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    return [int(model.config[key]) for key in keys]


def _break_even_query_len(model: ModelTraits) -> int:
    """The query length from which expanding the latents is less work than absorbing. It is 170 for DeepSeek."""
    _, rank, nope, _, value = _sizes(model)
    return rank * (nope + value) // max(2 * rank - nope - value, 1)


class MLA(Attention):
    """DeepSeek's latent attention: absorbed decode, and expanded prefill in a bounded workspace."""

    Options = MLAOptions
    vllm_adapter = "runner_plugins.attention.mla.vllm_adapter"

    def __init__(self, options: MLAOptions, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self.served: list[ModelTraits] = []
        self.workspace = 0
        self.released_bytes = 0
        self._expand_from = 0
        # A decode-only node has no prefill. Expanding rounds differently from decoding, which is always absorbed.
        self._expands = not engine.decode_only and not engine.batch_invariant

    @hookimpl
    def serves_attention(self, model: ModelTraits) -> str | None:
        if not model.config.get("kv_lora_rank") or model.config.get("index_topk") or model.expands_latents:
            return None
        self.served.append(model)
        self._expand_from = _break_even_query_len(model)
        self.workspace = workspace_tokens(self.options.workspace_tokens, self.engine)
        return f"{model.architecture} caches a latent of rank {model.config['kv_lora_rank']}"

    def make_layers(self, site: LatentSite, prepare: Prepare) -> list[CacheLayer]:
        weights = prepare_weights(site, self.backend, prepare, fused=self.options.fused_prolog, expands=True)
        if not self._expands:
            self.released_bytes += weights.prefill_only_bytes
            weights = evolve(weights, expansion=None)
        return MLALayer(site, self.backend, weights, fused=self.options.fused_prolog).caches

    def scratch_bytes(self) -> int:
        return max(map(self._prefill_scratch, self.served)) if self._expands else 0

    def stats(self) -> dict[str, int]:
        return {"workspace_tokens": self.workspace, "released_bytes": self.released_bytes}

    def _prefill_scratch(self, model: ModelTraits) -> int:
        """One chunk of context, gathered and expanded, and the float32 partial results that it is merged with."""
        heads, rank, nope, rope, value = _sizes(model)
        heads //= self.engine.layout.tensor
        per_token = (rank + rope + heads * (2 * nope + rope + value)) * model.dtype.itemsize
        merging = 4 * 4 * self.engine.max_tokens * heads * value
        return min(self.workspace, self.engine.max_model_len) * per_token + merging

    @hookimpl
    @skippable
    def build_metadata(self, batch: Batch, sequences: Sequences, captured: bool) -> MLAMetadata:
        # Expanding loops over lengths on the host.
        if captured or not self._expands or sequences.pooled:
            return MLAMetadata(sequences)
        absorbed = batch.num_decodes
        while absorbed < len(batch.rows) and batch.query_lens[absorbed] < self._expand_from:
            absorbed += 1  # a short prefill, such as the tail of a cached prompt, is absorbed like a decode
        return MLAMetadata(sequences, prefill_part(batch, sequences, absorbed, self.workspace))
