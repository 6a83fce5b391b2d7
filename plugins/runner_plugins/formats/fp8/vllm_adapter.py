"""vLLM's own config parses the settings, and knows which layers they leave out."""

from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from runner_plugins.formats.eight_bit import BY_TENSOR, ONE_NUMBER, Tensors, eight_bit_scheme, static_rounding
from runner_plugins.formats.online import KEPT, online_8_bit_scheme
from runner_strategies import InputQuantization, Refusal, WeightScheme

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def _block_scales(scales: Tensor, _: tuple[int, int]) -> Tensors:
    return {"weight_scale_inv": scales.float() if scales.dtype == E8M0 else scales}


class FormatConfig(Fp8Config):
    is_online: bool
    rounds_scales: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Fp8Config:
        parsed: Any = super().from_config(config)
        if parsed.store_dtype not in (None, "fp8"):
            raise Refusal(
                f"this fp8 checkpoint stores its experts as {parsed.store_dtype}, which the plugin cannot read"
            )
        parsed.is_online, parsed.rounds_scales = bool(config.get("online")), config.get("scale_fmt") == "ue8m0"
        result: Fp8Config = parsed
        return result

    def scheme_of(self, layer: nn.Module, prefix: str) -> WeightScheme | None:
        if self.is_online:
            return None if prefix.endswith(KEPT) else online_8_bit_scheme(FP8)
        if is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping):
            return None
        if self.weight_block_size is not None:
            outputs, inputs = self.weight_block_size
            rounding = InputQuantization(FP8, group=inputs, scale_dtype=E8M0 if self.rounds_scales else torch.float32)
            scheme = eight_bit_scheme(FP8, (outputs, inputs), "weight_scale_inv", lambda _: rounding, {})
            return evolve(scheme, converters={"weight_scale_inv": _block_scales})
        if self.activation_scheme == "dynamic":
            return eight_bit_scheme(FP8, BY_TENSOR, "weight_scale", lambda _: InputQuantization(FP8), {})
        static = {"input_scale": ONE_NUMBER}
        return eight_bit_scheme(
            FP8, BY_TENSOR, "weight_scale", lambda t: static_rounding(FP8, t["input_scale"]), static
        )
