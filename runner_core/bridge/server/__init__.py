"""Middleware for vLLM's OpenAI server."""

from runner_core.bridge.server.guard import ServerGuard

__all__ = ["ServerGuard"]
