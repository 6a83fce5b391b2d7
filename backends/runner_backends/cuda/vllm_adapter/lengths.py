"""A batch's lengths and block table, in the forms that vLLM's attention kernels take."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from attrs import frozen
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available

from runner_strategies import Sequences

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def once_per_pass(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets the layers of one forward pass share a result. The arguments must be positional and hashable.

    The result is kept in vLLM's forward context, which ends with the pass. So one that was made inside a capture is
    never seen outside it. Without a context, each call computes it afresh.
    """

    @wraps(function)
    def shared(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not is_forward_context_available():
            return function(*arguments, **keywords)
        results: dict[Any, Result] = get_forward_context().additional_kwargs.setdefault(__name__, {})
        if (key := (function, arguments)) not in results:
            results[key] = function(*arguments, **keywords)
        return results[key]

    return shared


@frozen(eq=False)
class Queries:
    """Packed queries, each of which is the end of its keys. All tensors are int32."""

    tokens: int
    """How many of the batch's leading tokens they cover. The others are padding."""
    longest: int
    """A bound on the length of a query. If it is 1, token `i` belongs to query `i`."""
    starts: Tensor
    """[queries + 1]"""
    kv_lens: Tensor
    """[queries]"""
    block_table: Tensor
    """[queries, blocks]"""


@once_per_pass
def queries_of(sequences: Sequences, tokens: int) -> Queries:
    """One query for each request. If `visible` replaces the causal mask, each token is a query of its own."""
    starts, kv_lens = sequences.query_starts.device.int(), sequences.kv_lens.device.int()
    longest = tokens if sequences.max_query_len is None else min(sequences.max_query_len, tokens)
    if longest <= 1 and sequences.max_query_len is not None:
        count = min(tokens, len(kv_lens))
        kv_lens = kv_lens[:count]
        if sequences.visible is not None:
            kv_lens = torch.minimum(kv_lens, sequences.visible.device[:count].int())
        return Queries(count, 1, starts[: count + 1], kv_lens, sequences.block_table[:count])
    if sequences.visible is None:
        # A bound of 1 would promise that no request before the last is empty.
        return Queries(tokens, max(longest, 2), starts, kv_lens, sequences.block_table)
    requests, is_padding = requests_of_tokens(sequences, tokens)
    kv_lens = torch.minimum(kv_lens[requests], sequences.visible.device.int()).masked_fill_(is_padding, 0)
    starts = torch.arange(tokens + 1, dtype=torch.int32, device=starts.device)
    return Queries(tokens, 1, starts, kv_lens, sequences.block_table[requests])


@once_per_pass
def requests_of_tokens(sequences: Sequences, tokens: int) -> tuple[Tensor, Tensor]:
    """[T] each: a token's request, and whether it is padding. Padding is given the last request."""
    ends = sequences.query_starts.device[1:]
    index = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends[:-1], index, right=True), index >= ends[-1]
