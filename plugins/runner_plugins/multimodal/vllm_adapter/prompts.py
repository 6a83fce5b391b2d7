"""What each request has in place of tokens, and the embeddings of a pass."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from attrs import frozen
from torch import Tensor
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import get_mm_features_in_window

from runner_plugins.multimodal import Multimodal
from runner_plugins.multimodal.vllm_adapter.encoders import GIVEN, Encoders
from runner_strategies import Batch, Ints, Refusal, WorkerAccess, WorkerExtension, starts_of

Rows = tuple[Ints, Tensor]  # indices of tokens, and the embeddings that take their place


@frozen(eq=False)
class GivenEmbeddings:
    """A request's `prompt_embeds`."""

    positions: Ints
    values: Tensor

    def within(self, first: int, end: int) -> Rows:
        start, stop = self.positions.searchsorted([first, end])
        return self.positions[start:stop] - first, self.values[start:stop]


class Prompts(WorkerExtension):
    def __init__(self, plugin: Multimodal, worker: WorkerAccess, config: Any) -> None:
        self._model: Any = worker.get_model()
        self._plugin, self._encoders = plugin, Encoders(plugin, self._model, config)
        self._features: dict[str, list[MultiModalFeatureSpec]] = {}  # both by request id
        self._given: dict[str, GivenEmbeddings] = {}
        self._embeds = plugin.ranks.pipeline.rank == 0
        plugin.embed, plugin.forget_encodings = self._embed, self._encoders.forget
        if self._embeds and config.model_config.supports_multimodal_inputs:
            plugin.encoder_bytes = self._encoders.measure(worker)

    def reset_encoder_cache(self) -> None:
        self._encoders.forget()

    def before_step(self, scheduled: Any) -> None:
        for request_id in (*scheduled.finished_req_ids, *(new.req_id for new in scheduled.scheduled_new_reqs)):
            for by_request in (self._features, self._given, self._plugin.images, self._plugin.rope.shifts):
                by_request.pop(request_id, None)
        self._encoders.forget(scheduled.free_encoder_mm_hashes)
        for new in scheduled.scheduled_new_reqs:
            try:
                self._add(new)
            except Exception as error:
                self._plugin.fail_request(new.req_id, f"its prompt cannot be read: {str(error) or repr(error)}")
        for request_id, updates in (getattr(scheduled, "encoder_input_updates", None) or {}).items():
            for index, data in updates.items():
                self._features[request_id][index] = replace(self._features[request_id][index], data=data)
        # Later requests may come without the data of these, even if this step does not reach them.
        for request_id, indices in scheduled.scheduled_encoder_inputs.items() if self._embeds else ():
            for index in indices:
                self._encoding(request_id, self._features[request_id][index])

    def _add(self, new: Any) -> None:
        plugin, features = self._plugin, list(new.mm_features)
        if features:
            self._features[new.req_id] = features
        if new.prompt_embeds is not None:
            self._given[new.req_id] = self._given_embeddings(new)
        if not (media := [feature for feature in features if feature.modality != GIVEN]):
            return
        if plugin.rope.tables:
            positions, shift = self._model.get_mrope_input_positions(list(new.prefill_token_ids), media)
            plugin.rope.add_request(new.req_id, positions.numpy(), int(shift))
        if plugin.attends_within_images:
            runs = (run for feature in media for run in feature.mm_position.extract_embeds_range())
            plugin.images[new.req_id] = [(first, last + 1) for first, last in runs]

    def _given_embeddings(self, new: Any) -> GivenEmbeddings:
        values, width = new.prompt_embeds, self._plugin.engine.model.hidden_size
        if values.dim() != 2 or values.shape[1] != width:
            raise Refusal(f"prompt_embeds must be [tokens, {width}], not {list(values.shape)}")
        is_token = np.zeros(len(values), dtype=np.bool_) if new.prompt_is_token_ids is None else new.prompt_is_token_ids
        given = np.flatnonzero(np.logical_not(is_token))
        return GivenEmbeddings(given + getattr(new, "prompt_embeds_offset", 0), values[given])

    def _encoding(self, request_id: str, feature: MultiModalFeatureSpec) -> Tensor | None:
        try:
            return self._encoders.encoding(feature)
        except Refusal as refusal:
            self._plugin.fail_request(request_id, str(refusal))
            return None

    def _items_within(self, request_id: str, first: int, end: int) -> Iterator[tuple[str, Ints, Tensor | None]]:
        """For each item that these positions touch: its modality, and its `Rows`. A broken one has no embeddings."""
        features = self._features.get(request_id, [])
        for feature in features[slice(*get_mm_features_in_window(features, first, end))]:
            place = feature.mm_position
            start, stop = max(first - place.offset, 0), min(end - place.offset, place.length)
            offsets = np.arange(start, stop)
            if place.is_embed is not None:  # a placeholder may have ordinary tokens within it
                offsets = offsets[place.is_embed[start:stop].numpy()]
            if len(offsets):
                encoded = self._encoding(request_id, feature)
                rows = slice(*place.get_embeds_indices_in_range(start, stop))
                yield feature.modality, offsets + place.offset - first, None if encoded is None else encoded[rows]

    def _embed(self, batch: Batch, token_ids: Tensor) -> Tensor:
        encoded: list[Rows] = []
        given: list[Rows] = []
        starts, width = starts_of(batch.query_lens), self._plugin.engine.model.hidden_size
        for index in np.flatnonzero(batch.positions_bound < batch.prefill_lens):
            request_id, first = batch.request_ids[index], int(batch.positions_bound[index])
            end = first + int(batch.query_lens[index])
            for modality, tokens, values in self._items_within(request_id, first, end):
                if values is None:  # NaN also fails a request that shares these blocks, and reaches a later stage
                    given.append((tokens + starts[index], torch.full((len(tokens), width), torch.nan)))
                else:
                    (given if modality == GIVEN else encoded).append((tokens + starts[index], values))
            if request_id in self._given:
                tokens, values = self._given[request_id].within(first, end)
                given.append((tokens + starts[index], values))
        return self._merged(token_ids, encoded, given)

    def _merged(self, token_ids: Tensor, encoded: list[Rows], given: list[Rows]) -> Tensor:
        upload = self._plugin.backend.upload
        # Qwen3-VL's forward pass clears its buffers under a condition in Python, which a graph has frozen.
        if clear := getattr(self._model, "_clear_deepstack_input_embeds", None):
            clear(self._plugin.engine.most_pass_tokens)
        if given:  # their placeholders may lie outside the vocabulary
            token_ids = token_ids.index_fill(0, upload(np.concatenate([tokens for tokens, _ in given])), 0)
        if encoded:
            is_encoded = np.zeros(len(token_ids), dtype=np.bool_)
            is_encoded[np.concatenate([tokens for tokens, _ in encoded])] = True
            values = [values for _, values in encoded]
            embeddings: Tensor = self._model.embed_input_ids(
                token_ids, values, is_multimodal=torch.from_numpy(is_encoded)
            )
        else:
            embeddings = self._model.embed_input_ids(token_ids)
        for tokens, rows in given:
            embeddings.index_copy_(0, upload(tokens), rows.to(embeddings))
        return embeddings
