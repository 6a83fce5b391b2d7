"""Runs a model's towers, once for each image, and keeps the results by the image's hash."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from runner_plugins.multimodal import Multimodal
from runner_strategies import Refusal, WorkerAccess

GIVEN = "prompt_embeds"  # the modality of embeddings within a chat


class Encoders:
    """Items are encoded one at a time, so that a broken one fails alone and the peak is that of the largest."""

    def __init__(self, plugin: Multimodal, model: Any, config: Any) -> None:
        self._plugin, self._model, self._config = plugin, model, config
        self._encodings: dict[str, Tensor] = {}
        self._width = 0  # of a tower's results, once one has run

    def encoding(self, feature: MultiModalFeatureSpec) -> Tensor:
        """[embeddings, width]. Raises `Refusal` if the item cannot be encoded."""
        if feature.identifier not in self._encodings:
            try:
                encoded = self._encode(feature.modality, feature.data)
                self._check(encoded, feature)
            except Exception as error:
                raise Refusal(f"its {feature.modality} cannot be encoded: {str(error) or repr(error)}") from error
            self._encodings[feature.identifier] = encoded
            self._plugin.counts["encoded"] += 1
            self._count()
        return self._encodings[feature.identifier]

    def _encode(self, modality: str, data: Any) -> Tensor:
        device, dtype = self._plugin.backend.device, self._plugin.engine.model.dtype
        if data is None:
            raise Refusal("it came without its data, and its encoding is no longer cached")
        if modality == GIVEN:
            given: Tensor = data["embedding"].data
            return given.to(device, dtype)
        [(_, _, arguments)] = group_and_batch_mm_kwargs([(modality, data)], device=device)
        with set_forward_context(None, self._config):
            [encoded] = self._model.embed_multimodal(**arguments)
        result: Tensor = encoded.to(dtype)
        return result

    def _check(self, encoded: Tensor, feature: MultiModalFeatureSpec) -> None:
        width = self._plugin.engine.model.hidden_size if feature.modality == GIVEN else self._width
        expected = [feature.mm_position.get_num_embeds(), width or encoded.shape[-1]]
        if list(encoded.shape) != expected:
            raise Refusal(f"it gives embeddings of shape {list(encoded.shape)}, and the prompt has room for {expected}")

    def forget(self, identifiers: list[str] | None = None) -> None:
        """All of them, unless some are named."""
        for identifier in list(self._encodings) if identifiers is None else identifiers:
            self._encodings.pop(identifier, None)
        self._count()

    def _count(self) -> None:
        self._plugin.counts["cached_encodings"] = len(self._encodings)

    def measure(self, worker: WorkerAccess) -> int:
        """The bytes of a full cache, and the peak of a tower on the largest item of each kind."""
        budget = MultiModalBudget(self._config, MULTIMODAL_REGISTRY, enable_cache=False)
        peak, model = 0, self._plugin.engine.model
        skips_profiling = self._config.model_config.multimodal_config.skip_mm_profiling
        for modality in () if skips_profiling else budget.mm_max_toks_per_item:
            for _, data in budget.get_dummy_encoder_profile_inputs(modality, max_items_per_batch=1):
                peak = max(peak, worker.peak_bytes(partial(self._learn_width, modality, data)))
        return peak + budget.encoder_cache_size * (self._width or model.hidden_size) * model.dtype.itemsize

    def _learn_width(self, modality: str, data: Any) -> None:
        self._width = self._encode(modality, data).shape[-1]
