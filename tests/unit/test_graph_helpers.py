"""The parts of `runner_graph` that need no capture: the plan of shapes, and collectives on one rank."""

import torch

from runner_graph import GraphPlan, start_all_gather, start_all_to_all_rows
from runner_strategies import Group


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
