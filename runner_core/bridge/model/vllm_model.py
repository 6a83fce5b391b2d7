"""One of vLLM's models, as the core sees it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from attrs import define, evolve, field
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from runner_core.bridge.model.stages import Stage
from runner_core.layer_owners import LayerOwners
from runner_strategies import CacheLayer, DraftPass, ModelInputs, ModelOutput


@define(eq=False)
class VllmModel:
    """One of vLLM's models, as `runner_core.model_path.Model`."""

    module: Any
    config: VllmConfig
    owners: LayerOwners
    weight_bytes: int
    max_len: int
    layers_by_plugin: dict[str, Sequence[CacheLayer]] = field(factory=dict)
    hidden_input: Tensor | None = None
    features: Callable[[Tensor, list[Tensor]], Tensor] | None = None  # for a target with a draft head
    stage: Stage | None = None  # for a target on several pipeline ranks
    is_draft: bool = False
    draft_pass: DraftPass | None = None  # if it stands for one pass of a draft model that has its own

    def for_pass(self, draft_pass: DraftPass) -> "VllmModel":
        return evolve(self, draft_pass=draft_pass, hidden_input=draft_pass.hidden_input)

    @property
    def query_len(self) -> int | None:
        return self.draft_pass.query_len if self.draft_pass else None

    @property
    def layers(self) -> list[CacheLayer]:
        return [layer for layers in self.layers_by_plugin.values() for layer in layers]

    @property
    def min_tokens(self) -> int:
        """DeepSeek's model decides by a tensor's length whether it is one rank's slice. That fails for one token."""
        return 2 if self.config.parallel_config.use_sequence_parallel_moe else 1

    def forward(self, inputs: ModelInputs) -> ModelOutput:
        call = self.draft_pass.forward if self.draft_pass else self.module
        keywords = dict(inputs.keywords)
        takes_ids = "inputs_embeds" not in keywords or getattr(self.module, "requires_raw_input_tokens", False)
        token_ids = inputs.token_ids if takes_ids else None
        with set_forward_context(None, self.config), single_pp_stage() if self.is_draft else nullcontext():
            if self.stage is not None:
                result = self.stage(token_ids, inputs.positions, inputs.hidden, **keywords)
            elif inputs.hidden is None:
                result = call(token_ids, inputs.positions, **keywords)
            else:
                result = call(token_ids, inputs.positions, inputs.hidden, **keywords)
        hidden, second = result if isinstance(result, tuple) else (result, None)
        if self.features is not None:
            return ModelOutput(hidden, self.features(hidden, second or []))
        return ModelOutput(hidden, hidden if second is None else second)

    def logits(self, hidden: Tensor) -> Tensor:
        compute = (self.draft_pass and self.draft_pass.logits) or self.module.compute_logits
        logits: Tensor = compute(hidden)
        return logits.float()


def bytes_read_in_a_step(module: nn.Module) -> int:
    """A step reads only a few rows of an embedding."""
    return sum(
        parameter.nbytes
        for layer in module.modules()
        if isinstance(layer, ParallelLMHead) or not isinstance(layer, VocabParallelEmbedding)
        for parameter in layer.parameters(recurse=False)
    )
