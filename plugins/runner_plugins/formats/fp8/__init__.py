from collections.abc import Mapping
from typing import Any

from runner_strategies import WeightFormat


class BlockFp8(WeightFormat):
    """FP8 weights with a scale for each block, as DeepSeek stores them."""

    vllm_adapter = "runner_plugins.formats.fp8.vllm_adapter"

    @classmethod
    def block_size(cls, settings: Mapping[str, Any]) -> int:
        return int(max(settings.get("weight_block_size") or [1]))
