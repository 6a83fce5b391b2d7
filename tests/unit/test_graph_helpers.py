"""The parts of `runner_graph` that need no capture: the plan of shapes, buffers, and collectives on one rank."""

import pytest
import torch

from runner_graph import GraphPlan, start_all_gather, start_all_to_all_rows
from runner_graph.buffers import copy_into
from runner_strategies import Group, Refusal


def test_sizes_from_an_iterator_are_planned_for_every_width():
    plan = GraphPlan.make(
        "full_decode_only", sizes=iter([1, 2]), token_sizes=(), widths=[1, 3], max_requests=8, max_tokens=64
    )
    assert [(shape.tokens, shape.requests) for shape in plan.shapes] == [(1, 1), (2, 2), (3, 1), (6, 2)]


def test_one_rank_gathers_tensors_of_different_types():
    tensors = [torch.arange(3, dtype=torch.bfloat16), torch.arange(2)]
    torch.testing.assert_close(start_all_gather(tensors, Group()).wait(), [x[None] for x in tensors])


def test_one_rank_keeps_its_own_rows():
    x = torch.arange(6.0).view(1, 3, 2)
    [arrived], counts = start_all_to_all_rows([x], torch.tensor([2]), Group()).wait()
    assert counts.tolist() == [2]
    assert torch.equal(arrived[0, :2], x[0, :2])


@pytest.mark.parametrize("shape", [(2, 1, 4), (2, 4), (1, 3, 4), (2, 3, 5), ()])
def test_a_value_of_another_shape_is_not_broadcast_into_its_buffer(shape):
    with pytest.raises(Refusal, match="cannot replay it"):
        copy_into(torch.zeros(2, 3, 4), torch.ones(shape))
