"""The sampler's kernels on Ascend."""

from runner_backends import AcceleratorBackend


class NpuSampling(AcceleratorBackend):
    """The part of the npu backend that turns logits into tokens."""
