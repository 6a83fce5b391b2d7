"""Plugins of kinds that we do not ship. This module is also their vllm_adapter."""

import torch
from attrs import frozen
from torch import nn
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from runner_backends import HostBackend
from runner_graph import between_pieces
from runner_strategies import Attention, CacheLayer, DevicePlatform, Plugin, hookimpl


class Adapters(Plugin):
    role = "feature"

    @classmethod
    def supports(cls, feature):
        return feature == "prompt_embeds"


class OtherAdapters(Adapters):
    pass


class DoubledNorm(Plugin):
    """Takes the last norm away from the built-in plugin, and doubles its result."""

    role = "feature"
    vllm_adapter = __name__

    class Layer(nn.Module):
        def __init__(self, backend, norm):
            super().__init__()
            self.backend, self.norm = backend, norm

        def forward(self, x, residual):
            out, summed = self.backend.add_normalize(x, residual, self.norm)
            return 2 * out, summed

    def convert(self, name, layer, loader):
        return self.Layer(self.backend, loader.norm(layer)) if name == "model.norm" else None


class ConvertsToText(DoubledNorm):
    def convert(self, name, layer, loader):
        return name


class TakesTwice(DoubledNorm):
    def convert(self, name, layer, loader):
        if name.endswith("o_proj"):
            loader.take_weight(layer)
            loader.take_weight(layer)


def convert_layer(plugin, name, layer, loader, **_):
    return plugin.convert(name, layer, loader) if isinstance(plugin, DoubledNorm) else None


@frozen(eq=False)
class ConvSite:
    name: str
    taps: torch.Tensor  # [channels, width]


class ConvLayer(CacheLayer):
    """A causal convolution, whose state is a request's last inputs."""

    def __init__(self, site, backend):
        super().__init__(site.name)
        self.taps, self.backend = site.taps, backend

    def bind(self, pages):
        channels, width = self.taps.shape
        self.states = pages[:, 0, 0].view(self.taps.dtype)[:, : channels * (width - 1)].unflatten(1, (-1, channels))

    def attend(self, x, out):
        sequences = self.slot.value
        where = sequences.query_starts.device, sequences.kv_lens.device, sequences.block_table
        self.backend.launch(self._convolve, out, x, *where)

    def _convolve(self, out, x, starts, lengths, table):
        out.zero_()
        for start, end, length, block in zip(starts[:-1], starts[1:], lengths, table[:, 0], strict=True):
            if end > start:
                past = self.states[block] if length > end - start else torch.zeros_like(self.states[0])
                inputs = torch.cat([past, x[start:end]])
                out[start:end] = (inputs.unfold(0, self.taps.shape[1], 1) * self.taps).sum(2)
                self.states[block] = inputs[-len(past) :]


class ShortConvolution(Attention):
    """LFM2's recurrent layers, without prefix caching or drafts."""

    vllm_adapter = __name__

    @classmethod
    def supports(cls, feature):
        return feature == "recurrent_layers"

    @hookimpl
    def claim_layers(self, model):
        return [index for index, kind in enumerate(model.config.get("layer_types") or ()) if kind == "conv"]

    @hookimpl
    def build_metadata(self, sequences):
        return sequences

    def make_layers(self, site, prepare):
        return [ConvLayer(site, self.backend)]


class ClaimsTooMuch(ShortConvolution):
    @hookimpl
    def claim_layers(self):
        return [7]


def attach(plugin, model, loader, **_):
    layers = []
    for module in (module for module in model.modules() if isinstance(module, ShortConv)):
        site = ConvSite(module.prefix, loader.take_weight(module.conv).values[:, 0])
        layers += plugin.make_layers(site, loader.prepare)

        def forward(hidden, output, module=module, layer=layers[-1]):
            before, after, x = module.in_proj(hidden)[0].chunk(3, dim=1)
            between_pieces(layer.attend, before * x, mixed := torch.empty_like(hidden))
            output.copy_(module.out_proj(after * mixed)[0])

        module.forward = forward
    return layers


class BlocksOf32(HostBackend):
    block_size = 32


class OnAMissingDevice(HostBackend):
    platform = DevicePlatform(device_type="xyz", module="torch_xyz", needs="the xyz driver")
