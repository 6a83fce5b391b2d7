"""Carrying the layers' outputs that an Eagle3 head reads through a pipeline, whatever the model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from runner_graph import all_gather
from runner_plugins.proposers.vllm_adapter import embedding_name
from runner_strategies import AUXILIARY, Ranks

NAME = AUXILIARY + "_{:04}"


class LayerTaps:
    """Torch hooks that collect those outputs on one pipeline stage. Tap i is the residual stream after i layers."""

    def __init__(self, target: Any, taps: Sequence[int], ranks: Ranks) -> None:
        decoder, self._ranks, self._tokens = target.model, ranks, 0
        self._outputs: dict[str, Tensor] = {}
        first, end = decoder.start_layer, decoder.end_layer
        if first == 0 and 0 in taps:
            getattr(decoder, embedding_name(target)).register_forward_hook(partial(self._collect, 0))
        for tap in (tap for tap in taps if first < tap <= end):
            decoder.layers[tap - 1].register_forward_hook(partial(self._collect, tap))
        self._from_earlier_stages = [NAME.format(tap) for tap in taps if tap <= first]
        self._make_empty = target.make_empty_intermediate_tensors
        target.make_empty_intermediate_tensors = self._with_earlier_taps
        target.register_forward_pre_hook(self._begin)
        target.register_forward_hook(self._finish)

    def _with_earlier_taps(self, *arguments: Any) -> Any:
        expected = self._make_empty(*arguments)
        expected.tensors |= dict.fromkeys(self._from_earlier_stages, expected["hidden_states"])
        return expected

    def _begin(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._tokens, self._outputs = len(inputs[1]), {}

    def _collect(self, tap: int, _: nn.Module, __: object, output: Tensor | tuple[Tensor, Tensor]) -> None:
        stream = output[0] + output[1] if isinstance(output, tuple) else output.clone()
        if len(stream := stream.flatten(0, -2)) != self._tokens:  # each tensor rank has a slice of the tokens
            stream = all_gather(stream, self._ranks.tensor).flatten(0, 1)[: self._tokens]
        self._outputs[NAME.format(tap)] = stream

    def _finish(self, _: nn.Module, __: object, output: Any) -> Any:
        outputs, self._outputs = self._outputs, {}
        if self._ranks.pipeline.is_last:
            return output, list(outputs.values())
        output.tensors |= outputs
        return output
