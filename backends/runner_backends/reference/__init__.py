"""The backend that the others are compared with."""

from runner_backends import HostBackend

__all__ = ["ReferenceBackend"]


class ReferenceBackend(HostBackend):
    """Plain torch, short enough to check by eye."""
