"""The bases for writing a backend. Ours are the packages below, each found by entry point as a third party's is."""

from runner_backends.accelerator.backend import AcceleratorBackend
from runner_backends.accelerator.graphs import AcceleratorGraph, AcceleratorGraphPool
from runner_backends.host.backend import HostBackend

__all__ = ["AcceleratorBackend", "AcceleratorGraph", "AcceleratorGraphPool", "HostBackend"]
