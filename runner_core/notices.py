"""Telling the user that a setting was not followed to the letter."""

import logging

# Not one of vLLM's loggers, which our commands silence. Unless the program sets one up, this goes to standard error.
_logger = logging.getLogger("runner_core")


def warn(message: str) -> None:
    _logger.warning("runner-core: %s", message)
