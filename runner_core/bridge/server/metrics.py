"""The workers' figures on the server's /metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

TIMEOUT = 2.0  # seconds to wait for the workers, which answer between steps
# name: (labels beyond engine and rank, what it counts)
COUNTERS = {
    "graph_replays": (["model"], "Passes replayed from a graph."),
    "graph_misses": (["model", "reason"], "Passes run eagerly."),
    "pass_tokens": (["model"], "Tokens in all passes, padding included."),
    "padding_tokens": (["model"], "Tokens that were only padding."),
    "drafted_tokens": (["position"], "Drafts that were verified."),
    "accepted_tokens": (["position"], "Drafts that were accepted."),
    "plugin_seconds": (["plugin", "hook"], "Time in a hook, with the passes and hooks that it calls."),
}


def _samples(stats: Mapping[str, Any]) -> Iterator[tuple[str, list[str], float]]:
    for model, prefix in (("target", ""), ("draft", "draft_")):
        for name in ("graph_replays", "pass_tokens", "padding_tokens"):
            yield name, [model], stats[prefix + name]
        for reason, count in stats[f"{prefix}eager_steps"].items():
            yield "graph_misses", [model, reason], count
    for name in ("drafted", "accepted"):
        for position, count in enumerate(stats[f"{name}_by_position"]):
            yield f"{name}_tokens", [str(position)], count
    for plugin, hooks in stats["plugin_seconds"].items():
        for hook, seconds in hooks.items():
            yield "plugin_seconds", [plugin, hook], seconds
    for plugin, figures in stats["plugin_stats"].items():
        for name, value in figures.items():
            if isinstance(value, Real):  # anything else would break the whole page
                yield "plugin_stat", [plugin, str(name)], float(value)


class RunnerMetrics:
    """ASGI middleware that adds to vLLM's own page. It asks the workers only when it is scraped."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._by_engine: list[list[Mapping[str, Any]]] = []
        self._asking: asyncio.Future[None] | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> list[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {
            name: CounterMetricFamily(f"runner_core_{name}", meaning, labels=["engine", "rank", *labels])
            for name, (labels, meaning) in COUNTERS.items()
        }
        families["plugin_stat"] = GaugeMetricFamily(
            "runner_core_plugin_stat", "A figure from a plugin's stats().", labels=["engine", "rank", "plugin", "name"]
        )
        for engine, ranks in enumerate(self._by_engine):
            for rank, stats in enumerate(ranks):
                for name, labels, value in _samples(stats):
                    families[name].add_metric([str(engine), str(rank), *labels], value)
        return list(families.values())

    async def _ask(self, call_all: Callable[..., Awaitable[Any]]) -> None:
        with suppress(Exception):  # the page matters most when the engine is dead; it keeps the last figures
            self._by_engine = await call_all("collective_rpc", "runner_stats")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].rstrip("/").endswith("/metrics"):
            await self._app(scope, receive, send)
            return
        if self._asking is None or self._asking.done():
            core = scope["app"].state.engine_client.engine_core
            self._asking = asyncio.ensure_future(self._ask(core.call_utility_all_async))
        await asyncio.wait([self._asking], timeout=TIMEOUT)
        ours = b""

        async def extended(message: Message) -> None:
            nonlocal ours
            if message["type"] == "http.response.start" and message["status"] == 200:
                ours = generate_latest(self._registry)
                message["headers"] = [pair for pair in message["headers"] if pair[0].lower() != b"content-length"]
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                message["body"] = message.get("body", b"") + ours
            await send(message)

        # Only plain text can be added to, and every scraper reads it.
        plain = [pair for pair in scope["headers"] if pair[0] not in (b"accept", b"accept-encoding")]
        await self._app({**scope, "headers": plain}, receive, extended)
