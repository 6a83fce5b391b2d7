"""What a plugin may know about the engine it runs in. All of it is known before weights load."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from attrs import field, frozen

from runner_strategies.ranks import Layout

GraphMode = Literal["none", "full_decode_only", "piecewise", "full_and_piecewise", "full"]
"""Which batches replay from graphs, as `mode` under `[graph]` in a profile."""


@frozen(kw_only=True)
class ModelTraits:
    """A target or draft model, as its configuration describes it."""

    name: str
    """Its folder or Hugging Face name."""
    architecture: str
    """The first of its `architectures`, such as `LlamaForCausalLM`."""
    dtype: torch.dtype
    """The type of its activations."""
    vocab_size: int
    """The number of token ids."""
    hidden_size: int
    """The width of its hidden states."""
    config: Mapping[str, Any] = field(factory=dict, repr=False)
    """The checkpoint's `config.json`."""
    quant_method: str | None = None
    """The name of its weight format, or None for unquantised weights."""
    expands_latents: bool = False
    """Whether its code expands latents before it caches them, as transformers' does. It then has `HeadSite`s."""
    has_experts: bool = False
    """Whether it is a mixture of experts."""


@frozen(kw_only=True)
class Speculation:
    """How the engine was asked to speculate."""

    method: str
    """The proposer plugin's name."""
    tokens: int
    """The most drafts that a request gets in one step."""
    model: ModelTraits | None = None
    """The draft model, if there is one."""
    settings: Mapping[str, Any] = field(factory=dict)
    """The fields of vLLM's speculative config."""
    greedy_drafts: bool = False
    """Whether drafts are the likeliest tokens, even for a request that samples."""
    enforce_eager: bool = False
    """Whether the draft model runs without graphs, whatever the target does."""
    tokens_by_batch_size: Sequence[int] = ()
    """If not empty, entry n is the most drafts after a step of n requests."""


@frozen(kw_only=True)
class EngineTraits:
    """The engine's settings that matter to plugins."""

    model: ModelTraits
    """The target model."""
    max_requests: int
    """The most requests in one step: `--max-num-seqs`."""
    max_tokens: int
    """The most tokens in one step: `--max-num-batched-tokens`."""
    max_model_len: int
    """The most tokens in one request."""
    block_size: int
    """The tokens in one block of the KV cache."""
    speculation: Speculation | None = None
    """None without speculative decoding."""
    layout: Layout = field(factory=Layout)
    """The number of ranks along each axis."""
    prefix_caching: bool = False
    """Whether a request may start from blocks that another has filled."""
    decode_only: bool = False
    """Whether this is a decode server: prompts arrive computed, and a preempted request is handed back."""
    features: tuple[str, ...] = ()
    """What the model and the flags ask for that only a plugin can provide. See `Plugin.supports`."""
    generates: bool = True
    """Whether it samples tokens. If not, the `read_out` hook gives each request's result."""
    batch_invariant: bool = False
    """Whether a request's results must be the same bits in any batch: `VLLM_BATCH_INVARIANT=1`.

    A plugin must then not choose its arithmetic by the batch or by the length of a query, or else raise `Refusal`.
    """
    verifies_graphs: bool = False
    """Whether replays are compared with eager passes, because the profile sets `verify` under `[graph]`."""

    @property
    def max_drafts(self) -> int:
        """The most drafts that a request gets in one step; 0 without speculation."""
        return self.speculation.tokens if self.speculation else 0

    @property
    def most_pass_tokens(self) -> int:
        """A bound on the tokens of any pass, with padding and a drafter's extra ones. Use it to size a buffer."""
        return self.max_tokens + 2 * self.max_requests * (self.max_drafts + 1) + self.layout.tensor
