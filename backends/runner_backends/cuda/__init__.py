"""The backend for NVIDIA GPUs."""

from runner_backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
