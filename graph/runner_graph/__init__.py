"""Capture, size choice and replay. Knows no attention variant and no device."""

from runner_graph.capture import Graph, between_pieces, result_between_pieces, update_tasks
from runner_graph.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from runner_graph.host import HostGraphPool, call_on_host, record_launch, recording, run_natively, unrecorded
from runner_graph.overlapped import start_all_gather, start_all_to_all_rows
from runner_graph.shapes import GraphPlan, Shape

__all__ = [
    "Graph",
    "GraphPlan",
    "HostGraphPool",
    "Shape",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "between_pieces",
    "call_on_host",
    "record_launch",
    "recording",
    "reduce_scatter",
    "result_between_pieces",
    "run_natively",
    "start_all_gather",
    "start_all_to_all_rows",
    "unrecorded",
    "update_tasks",
]
