from runner_backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
