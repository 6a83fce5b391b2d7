"""The backend for x86-64 and arm64 processors."""

from runner_backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
