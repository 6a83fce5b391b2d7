"""The toy model as the runner sees it: the backend's operations around an attention plugin's layers."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from runner_core.blame import blamed
from runner_core.conformance import weights as toy
from runner_core.conformance.oracle import Attend
from runner_core.conformance.recurrent_toy import RecurrentPart
from runner_core.layer_owners import LayerOwners
from runner_core.packing import Packer
from runner_core.selection import Selection
from runner_graph import between_pieces
from runner_graph.buffers import map_tensors
from runner_strategies import Attention, CacheLayer, HeadSite, LatentSite, ModelInputs, ModelOutput, Refusal, Routing


class ToyModel:
    """A target or a drafter, whose attention layers are made by the plugins that `owners` names."""

    def __init__(self, checkpoint: toy.Checkpoint, selection: Selection, owners: LayerOwners, *, is_head: bool) -> None:
        backend, engine, sizes = selection.backend, selection.engine, checkpoint.sizes
        self.max_len = checkpoint.max_len
        self.min_tokens = 1
        self.query_len: int | None = None
        self.weight_bytes = len(checkpoint.blocks) ** 4  # only the ratio matters: a drafter is cheap
        self.hidden_input = torch.zeros(0, sizes.width, dtype=sizes.dtype, device=backend.device) if is_head else None
        self.layers_by_plugin: dict[str, Sequence[CacheLayer]] = {}
        self.references: tuple[Attend | None, ...] = ()  # for the oracle
        self.entries: dict[str, tuple[int, int]] = {}  # each cache's heads, and the size of an entry
        self.states: dict[str, int] = {}  # the size of each recurrent layer's page
        self._backend = backend
        self._routing = Routing(top_k=sizes.chosen_experts)
        self._weights = weights = map_tensors(checkpoint, lambda tensor: tensor.to(backend.device))
        self._attending: list[Any] = []

        prepare = Packer(backend, selection.packing).prepare
        matrices = [weights.embedding, weights.join, weights.head]
        most_tokens = engine.max_tokens + engine.max_requests
        selected = torch.zeros(most_tokens, sizes.selected, dtype=torch.int32, device=backend.device)
        for index, block in enumerate(weights.blocks):
            site: Any = block.site
            name = str((isinstance(site, RecurrentPart) and owners.states) or owners.of(index))
            if not isinstance(plugin := selection.plugins[name], Attention):
                raise Refusal(f"plugin '{name}' must subclass runner_strategies.Attention to be checked")
            changes_maths = type(plugin).reference_attention is not Attention.reference_attention
            self.references += (plugin.reference_attention if changes_maths else None,)
            if isinstance(site, RecurrentPart):
                matrices.append(site.projection)
                self.states[site.site.name], site = site.page_size, site.site
            elif isinstance(site, HeadSite):
                self.entries[site.name] = toy.KV_HEADS, site.key_size + site.value_size
            else:
                self.entries[site.name] = 1, site.sizes.rank + site.sizes.rope
                if backend.rope_apart:
                    site = evolve(site, rope_name=f"{site.name}.rope")
                    self.entries |= {site.name: (1, site.sizes.rank), f"{site.name}.rope": (1, site.sizes.rope)}
                if site.indexer:
                    self.entries[site.indexer.name] = 1, sizes.index_size
                    site = evolve(site, selection=selected)
            layers = blamed(name, "make_layers", plugin.make_layers, site, prepare)
            self.layers_by_plugin[name] = [*self.layers_by_plugin.get(name, ()), *layers]
            self._attending.append(layers[0])
            matrices += block.query_key_value, block.output, block.router, block.gate_up, block.down
        self._prepared = {weight: prepare(weight) for weight in matrices}

    def forward(self, inputs: ModelInputs) -> ModelOutput:
        backend, weights, prepared = self._backend, self._weights, self._prepared
        hidden = backend.embed(inputs.token_ids, prepared[weights.embedding])
        if inputs.hidden is not None:
            hidden = backend.linear(torch.cat([hidden, inputs.hidden], dim=1), prepared[weights.join])
        change = torch.zeros_like(hidden)
        for block, layer in zip(weights.blocks, self._attending, strict=True):
            x, hidden = backend.add_normalize(change, hidden, block.attention_norm)
            change = backend.linear(self._attend(block, layer, x, inputs.positions).flatten(1), prepared[block.output])
            x, hidden = backend.add_normalize(change, hidden, block.expert_norm)
            routed = backend.route(backend.linear(x, prepared[block.router], dtype=torch.float32), self._routing)
            change = backend.experts(x, *routed, prepared[block.gate_up], prepared[block.down], None)
        hidden, _ = backend.add_normalize(change, hidden, weights.norm)
        return ModelOutput(hidden, hidden)

    def _attend(self, block: toy.Block, layer: Any, x: Tensor, positions: Tensor) -> Tensor:
        if isinstance(part := block.site, RecurrentPart):
            out = x.new_empty(len(x), toy.HEADS * self._weights.sizes.head)
            projected = self._backend.linear(x, self._prepared[part.projection])
            between_pieces(lambda y, out: out.copy_(layer.attend(*part.inputs(y)).flatten(1)), projected, out)
            return out
        if isinstance(block.site, LatentSite):
            out = x.new_empty(len(x), toy.HEADS, block.site.sizes.value)
            between_pieces(layer.attend, x, positions, out)
            return out
        assert isinstance(block.site, HeadSite)
        out = x.new_empty(len(x), toy.HEADS, block.site.key_size)
        between_pieces(layer.attend, *self._heads(block, x, positions), out)
        return out

    def _heads(self, block: toy.Block, x: Tensor, positions: Tensor) -> Sequence[Tensor]:
        """The queries, keys and values."""
        heads = self._backend.linear(x, self._prepared[block.query_key_value]).unflatten(
            1, (-1, self._weights.sizes.head)
        )
        self._backend.rotate(heads[:, : toy.HEADS + toy.KV_HEADS], positions, block.rotary)
        return torch.tensor_split(heads, [toy.HEADS, toy.HEADS + toy.KV_HEADS], dim=1)

    def _store_context(self, inputs: ModelInputs) -> ModelOutput:
        assert inputs.hidden is not None
        for block, layer in zip(self._weights.blocks, self._attending, strict=True):
            x = self._backend.normalize(inputs.hidden, block.attention_norm)
            between_pieces(layer.store, *self._heads(block, x, inputs.positions)[1:])
        return ModelOutput(x, x)

    def as_block_head(self, block_width: int) -> list["ToyModel"]:
        """The two passes of a block head, over this head's layers."""
        context, block = copy(self), copy(self)
        context.forward = self._store_context  # type: ignore[method-assign]
        block.hidden_input, block.query_len = None, block_width or None
        return [context, block]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._backend.linear(hidden, self._prepared[self._weights.head], dtype=torch.float32)
