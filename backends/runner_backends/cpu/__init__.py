from runner_backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
