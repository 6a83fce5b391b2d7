"""Triton kernels. Grids depend on shapes alone, so each can be captured. Rows are dense.

Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, or when a pointer's alignment changes.
So `do_not_specialize` names all that depends on the batch. An index is widened to int64 before it meets a stride.
"""

from runner_backends.cuda.kernels.attention import LEAST_RANK, attend, join_splits, rank_keys
from runner_backends.cuda.kernels.convolution import convolve
from runner_backends.cuda.kernels.products import multiply
from runner_backends.cuda.kernels.rows import Coding
from runner_backends.cuda.kernels.writes import rotate, write_kv

__all__ = ["LEAST_RANK", "Coding", "attend", "convolve", "join_splits", "multiply", "rank_keys", "rotate", "write_kv"]
