"""The `pooling` plugin. The poolers are vLLM's, and the adapter drives them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from runner_strategies import Backend, Batch, EngineTraits, Plugin, Refusal, hookimpl, starts_of


class Pooling(Plugin):
    """Embeddings, classification and reranking: a request's result is made of its hidden states."""

    role = "feature"
    vllm_adapter = "runner_plugins.pooling.vllm_adapter"
    pool: Callable[[Batch, Tensor], Sequence[Tensor | None]]  # the adapter sets it

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        if engine.speculation and not engine.generates:
            raise Refusal("a pooling model generates no tokens, so it takes no proposer")
        self.takes_token_types = False
        self.second_texts: dict[str, tuple[int, int]] = {}  # by request id: the positions whose token type is 1

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "pooling"

    @hookimpl
    def model_inputs(self, batch: Batch, token_ids: Tensor) -> dict[str, Tensor] | None:
        """A cross-encoder tells a query from its document by the tokens' types."""
        if not self.takes_token_types:
            return None
        types, starts = np.zeros(len(token_ids), dtype=np.int64), starts_of(batch.query_lens)
        for index, request_id in enumerate(batch.request_ids):
            first, end = (
                max(each - batch.positions_bound[index], 0) for each in self.second_texts.get(request_id, (0, 0))
            )
            types[starts[index] : starts[index + 1]][first:end] = 1
        return {"token_type_ids": self.backend.upload(types)}

    @hookimpl
    def read_out(self, batch: Batch, hidden: Tensor) -> Sequence[Tensor | None]:
        return self.pool(batch, hidden)
