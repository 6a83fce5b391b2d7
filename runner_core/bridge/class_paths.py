"""The names by which vLLM finds our classes. Users type these too, so they never change."""

WORKER = "runner_core.Worker"
SCHEDULER = "runner_core.bridge.scheduler.make_scheduler"
CORRECTED = "runner_core.bridge.corrections.make_scheduler"
SERVER_GUARD = "runner_core.bridge.server.ServerGuard"
METRICS = "runner_core.bridge.metrics.RunnerMetrics"
