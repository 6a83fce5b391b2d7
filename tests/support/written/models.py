"""Float32 models of what the fixtures stand for."""

import json
from functools import cache

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from support.checkpoints import new_folder
from support.written.files import cache_rounding, quantised_layers, read_json, stored_modules
from support.written.formats import Layer


@cache
def restored(name):
    """The folder of the dequantised checkpoint. It also holds the biases that transformers has no place for."""
    tensors = {
        f"{module}.{last}": tensor
        for module, stored in stored_modules(name).items()
        for last, tensor in stored.items()
        if last in ("weight", "bias", "e_score_correction_bias")
    }
    tensors |= {f"{module}.weight": layer.folded for module, layer in quantised_layers(name).items()}
    folder = new_folder()
    tensors = {key: tensor.float().contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = {key: value for key, value in read_json(name).items() if "quantiz" not in key and key != "torch_dtype"}
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "float32"}))
    return str(folder)


class RoundingLinear(nn.Module):
    def __init__(self, layer: Layer, bias=None):
        super().__init__()
        self.layer, self.bias = layer, bias

    def forward(self, inputs):
        if self.layer.transform is not None:
            inputs = inputs @ self.layer.transform
        return nn.functional.linear(self.layer.round_inputs(inputs), self.layer.weight, self.bias)


class RoundingExperts(nn.Module):
    """Every expert sees every token, which changes nothing because no scale is shared between tokens."""

    def __init__(self, layers, prefix, count):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.ModuleList(RoundingLinear(layers[f"{prefix}.{index}.{part}_proj"]) for part in ("gate", "up", "down"))
            for index in range(count)
        )

    def forward(self, hidden, chosen, weights):
        outputs = torch.stack(
            [down(nn.functional.silu(gate(hidden)) * up(hidden)) for gate, up, down in self.experts], 1
        )
        return (outputs.take_along_dim(chosen[..., None], dim=1) * weights[..., None]).sum(1)


def _attend_to_rounded(module, query, keys, values, *rest, **options):
    def rounded(part, states):
        rounding = module.cache_rounding[part]
        return rounding(states.transpose(1, 2).flatten(2)).unflatten(2, (states.shape[1], -1)).transpose(1, 2)

    return eager_attention_forward(module, query, rounded("keys", keys), rounded("values", values), *rest, **options)


AttentionInterface.register("eager_rounded_cache", _attend_to_rounded)
AttentionMaskInterface.register("eager_rounded_cache", eager_mask)


def _add_biases(model, name):
    for path, module in model.named_modules():
        if (bias := stored_modules(name).get(path, {}).get("bias")) is not None:
            module.bias = nn.Parameter(bias.float())
            if not isinstance(module, nn.Linear):
                module.register_forward_hook(lambda norm, inputs, output: output + norm.bias)


def _round_inputs(model, name):
    layers = quantised_layers(name)
    for path, module in list(model.named_modules()):
        if path in layers and not path.endswith("kv_b_proj"):
            model.set_submodule(path, RoundingLinear(layers[path], module.bias))
        elif f"{path}.0.gate_proj" in layers:
            model.set_submodule(path, RoundingExperts(layers, path, module.num_experts))


def _round_cache(model, name):
    for index, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        attention.cache_rounding = rounding = cache_rounding(name, f"model.layers.{index}.self_attn")
        if latent := rounding.get("latent"):
            attention.kv_a_layernorm.register_forward_hook(lambda norm, inputs, output, latent=latent: latent(output))
        elif rounding:
            model.config._attn_implementation = "eager_rounded_cache"


def reference(name, *, rounds_inputs=False, rounds_cache=True):
    """A new transformers model, without any MTP layer. It rounds the current tokens' keys as it does earlier ones."""
    model = AutoModelForCausalLM.from_pretrained(restored(name), dtype=torch.float32, attn_implementation="eager")
    _add_biases(model, name)
    if rounds_inputs:
        _round_inputs(model, name)
    if rounds_cache:
        _round_cache(model, name)
    return model.eval().requires_grad_(False)
