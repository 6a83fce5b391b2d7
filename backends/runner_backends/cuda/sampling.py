"""The sampler's kernels on an NVIDIA GPU."""

from runner_backends import AcceleratorBackend


class CudaSampling(AcceleratorBackend):
    """The part of the cuda backend that turns logits into tokens."""
