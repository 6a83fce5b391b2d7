"""Makes vLLM's server report failures: a dead engine in its exit status, and NaN logits in its metrics."""

from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.v1.engine.exceptions import EngineDeadError


def _fail_with_engine(state: Any) -> None:
    """After its engine dies, vLLM's server exits with status 0, so a supervisor would not restart it."""
    shut_down = state.server.shutdown

    async def shutdown(*args: Any, **kwargs: Any) -> None:
        engine = state.engine_client
        died = engine.errored and not engine.engine_core.resources.stop_requested
        await shut_down(*args, **kwargs)
        if died:
            raise EngineDeadError()

    state.server.shutdown = shutdown


def _count_failed_as_corrupted(processor: Any) -> None:
    """vLLM counts a request with NaN logits only if it ends without an error."""
    process = processor.process_outputs

    def process_outputs(outputs: Any, timestamp: Any = None, stats: Any = None, *args: Any, **kwargs: Any) -> Any:
        if stats is not None:
            stats.num_corrupted_reqs += sum(1 for output in outputs if output.error and output.num_nans_in_logits)
        return process(outputs, timestamp, stats, *args, **kwargs)

    processor.process_outputs = process_outputs


class ServerGuard:
    """Wraps two of the server's methods when it starts. It is ASGI middleware because vLLM can load that by name."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        if scope["type"] == "lifespan" and getattr(state, "engine_client", None) and hasattr(state, "server"):
            _fail_with_engine(state)
            _count_failed_as_corrupted(state.engine_client.output_processor)
        await self._app(scope, receive, send)
