"""The forward passes of Mamba2's layer and of LFM2's short convolution."""

import math
from typing import Any

import torch
from torch import Tensor

from runner_graph import result_between_pieces
from runner_plugins.attention.recurrent.vllm_adapter.common import Forward
from runner_strategies import Attention, GatedNorm, Refusal, StateSite, StateSpace, StateSpaceSite


def _step_range(config: Any) -> tuple[float, float]:
    """vLLM ignores these limits, and transformers applies them."""
    if config.model_type == "zamba2":
        return config.time_step_min, math.inf
    least, largest = getattr(config, "time_step_limit", None) or (0, math.inf)
    return float(least), float(largest)


class Mamba2Forward(Forward):
    site: StateSpaceSite

    def __init__(self, module: Any, plugin: Attention, model_config: Any) -> None:
        super().__init__(module, plugin, model_config)
        rate, step_bias, skip = (parameter.data.float() for parameter in (module.A, module.dt_bias, module.D))
        self.site = StateSpaceSite(
            **self.site_fields(module.conv1d, module.activation),
            heads=module.num_heads // module.tp_size,
            head_size=module.head_dim,
            groups=module.n_groups // module.tp_size,
            state_size=module.ssm_state_size,
            space=StateSpace(rate=rate, step_bias=step_bias, skip=skip, step_range=_step_range(model_config)),
        )
        norm, self.norm = module.norm, None
        gate_first = not getattr(model_config, "mamba_norm_before_gate", False)  # vLLM ignores this key of Falcon-H1's
        if norm.use_rms_norm and norm.n_groups % norm.tp_size == 0:
            gain = norm.weight.data.float().view(-1, norm.group_size)
            self.norm = GatedNorm(gain=gain, eps=norm.variance_epsilon, gate_first=gate_first)
        elif norm.use_rms_norm and not gate_first:
            raise Refusal("with mamba_norm_before_gate, the tensor-parallel size must divide mamba_n_groups")

    def __call__(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        site, projected = self.site, self.module.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = projected * mup_vector
        gate, x, dt = projected.tensor_split([site.heads * site.head_size, -site.heads], dim=1)
        mixed = result_between_pieces(self.layer.attend, (len(x), site.heads, site.head_size), x, dt).flatten(1)
        result: Tensor = self.module.out_proj(self._gated(mixed, gate))[0]
        return result

    def _gated(self, x: Tensor, gate: Tensor) -> Tensor:
        if self.norm is None:  # there is no norm, or its one group spans the ranks
            gated: Tensor = self.module.norm.forward_native(x, gate)
            return gated
        x, gate = (torch.unflatten(part, 1, self.norm.gain.shape) for part in (x, gate))
        return self.backend.gated_normalize(x, gate, self.norm).flatten(1)


class ShortConvForward(Forward):
    def __init__(self, module: Any, plugin: Attention, model_config: Any) -> None:
        super().__init__(module, plugin, model_config)
        self.site = StateSite(**self.site_fields(module.conv, None))

    def __call__(self, hidden_states: Tensor, output: Tensor) -> None:
        before, after, x = self.module.in_proj(hidden_states)[0].chunk(3, dim=1)
        mixed = result_between_pieces(self.layer.attend, x.shape, before * x)
        output.copy_(self.module.out_proj(after * mixed)[0])
