"""Which tokens go to which experts, in the form that vLLM's kernels take."""

from importlib import import_module

import torch
from torch import Tensor

alignment = import_module("vllm.model_executor.layers.fused_moe.moe_align_block_size")


class Assignment:
    """The router's choices for one layer. A pair is a token with one of its experts."""

    def __init__(self, weights: Tensor, ids: Tensor, experts: int, all_experts: bool) -> None:
        self.tokens, self.top_k = ids.shape
        self.weights = weights.contiguous()  # [tokens, top_k]
        self.ids = ids.flatten()  # [pairs]; -1 is another rank's expert
        self.expert_map: Tensor | None = None
        # vLLM skips the experts that its map marks as absent. So other ranks' experts become one absent expert, 0.
        if not all_experts:
            self.expert_map = torch.arange(-1, experts, dtype=torch.int32, device=ids.device)
            ids, experts = ids + 1, experts + 1
        self.mapped_ids, self.mapped_experts = ids.int().contiguous(), experts
        self._sorted: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def sorted_into(self, tile: int) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs by expert and padded to tiles of this many, each tile's expert, and the padded count."""
        if tile not in self._sorted:
            self._sorted[tile] = alignment.moe_align_block_size(
                self.mapped_ids, tile, self.mapped_experts, self.expert_map, ignore_invalid_experts=True
            )
        return self._sorted[tile]

    def result(self, outputs: int, dtype: torch.dtype, is_last: bool) -> Tensor:
        """[pairs, outputs] for a kernel to fill. It skips absent experts' rows, which the final sum reads."""
        new = torch.zeros if is_last and self.expert_map is not None else torch.empty
        return new(len(self.ids), outputs, dtype=dtype, device=self.ids.device)
