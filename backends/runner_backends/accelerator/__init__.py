"""What the cuda and npu backends share. Nothing here waits for the device."""

from runner_backends.accelerator.backend import AcceleratorBackend

__all__ = ["AcceleratorBackend"]
