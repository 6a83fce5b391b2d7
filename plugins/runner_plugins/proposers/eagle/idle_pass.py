"""A pass that ends as soon as a head's last layer has cached its keys and values.

A step without drafts needs no more, and so saves that layer's attention, output projection and MLP.
"""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn


class _CacheFilledError(Exception):
    """Leaves the head's forward pass, whatever its class."""


def _store_and_stop(attention: Any, inputs: tuple[Tensor, ...]) -> None:
    if getattr(attention.impl, "can_store", False):  # otherwise the attention plugin needs the whole pass
        attention.impl.store(*(each.unflatten(1, (attention.num_kv_heads, -1)) for each in inputs[1:3]))
        raise _CacheFilledError


def fill_cache(
    head: nn.Module, last_attention: nn.Module, token_ids: Tensor, positions: Tensor, hidden: Tensor
) -> Tensor:
    with last_attention.register_forward_pre_hook(_store_and_stop), suppress(_CacheFilledError):
        head(token_ids, positions, hidden)
    return hidden
