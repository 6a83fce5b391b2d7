"""Warnings to the user, such as that a setting was adjusted or ignored."""

import logging

# Our commands silence vLLM's loggers, so use our own. It writes to standard error unless logging is configured.
_logger = logging.getLogger("runner_core")


def warn(message: str) -> None:
    _logger.warning("runner-core: %s", message)
