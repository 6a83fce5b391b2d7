"""The backend for Ascend devices."""

from runner_backends.npu.backend import NpuBackend

__all__ = ["NpuBackend"]
