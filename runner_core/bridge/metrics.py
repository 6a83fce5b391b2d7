"""The path that users give to --middleware."""

from runner_core.bridge.server.metrics import RunnerMetrics

__all__ = ["RunnerMetrics"]
