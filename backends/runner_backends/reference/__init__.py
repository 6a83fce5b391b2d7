from runner_backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
