from runner_backends.npu.backend import NpuBackend

__all__ = ["NpuBackend"]
