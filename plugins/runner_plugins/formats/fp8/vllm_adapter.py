"""vLLM's own config parses the settings, and knows which layers they leave out."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from runner_plugins.formats.eight_bit import eight_bit_scheme
from runner_strategies import Refusal, WeightScheme


class FormatConfig(Fp8Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Fp8Config:
        parsed = super().from_config(config)
        if parsed.weight_block_size is None or parsed.store_dtype not in (None, "fp8"):
            raise Refusal("this fp8 checkpoint has per-tensor scales or 4-bit experts; the fp8 plugin reads block FP8")
        return parsed

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        if is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping):
            return None
        outputs, inputs = self.weight_block_size or (1, 1)
        return eight_bit_scheme(torch.float8_e4m3fn, (outputs, inputs), "weight_scale_inv")
