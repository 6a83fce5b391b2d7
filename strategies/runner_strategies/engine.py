"""What a plugin may know about the engine it runs in. All of it is known before weights load."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from attrs import field, frozen

from runner_strategies.ranks import Layout

GraphMode = Literal["none", "full_decode_only", "piecewise", "full"]


@frozen(kw_only=True)
class ModelTraits:
    name: str
    architecture: str
    dtype: torch.dtype
    vocab_size: int
    hidden_size: int
    config: Mapping[str, Any] = field(factory=dict, repr=False)  # the checkpoint's config.json


@frozen(kw_only=True)
class Speculation:
    method: str  # the proposer plugin's name
    tokens: int  # the most drafts a request gets in one step
    model: ModelTraits | None = None
    settings: Mapping[str, Any] = field(factory=dict)  # other fields of vLLM's speculative config
    greedy_drafts: bool = False  # the likeliest tokens, even for a request that samples


@frozen(kw_only=True)
class EngineTraits:
    model: ModelTraits
    max_requests: int  # in one step
    max_tokens: int  # in one step
    max_model_len: int
    block_size: int
    speculation: Speculation | None = None
    layout: Layout = field(factory=Layout)
    prefix_caching: bool = False
    decode_only: bool = False  # prompts arrive computed, and a preempted request is handed back

    @property
    def max_drafts(self) -> int:
        return self.speculation.tokens if self.speculation else 0
