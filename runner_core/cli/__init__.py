"""The `runner-core` command."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from runner_core.cli import process
from runner_core.cli.parser import make_parser

USAGE_ERROR, INTERRUPTED = 2, 130


def _set_up_vllm(command: str, verbose: bool) -> None:
    """Sets the environment variables that vLLM reads at import, unless the user has set them."""
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if sys.platform == "linux":
        settings["GLOO_SOCKET_IFNAME"] = "lo"
    if command == "generate":  # a single process starts sooner, and its exceptions reach us directly
        settings["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if not verbose:
        settings |= {"VLLM_LOGGING_LEVEL": "CRITICAL", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
        settings |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore"}
        logging.getLogger("torch.utils.cpp_extension").disabled = True  # warns that there is no CUDA
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def _message(error: BaseException) -> str:
    """Returns an error's message for the user. From pydantic's errors, which vLLM raises, it takes only the causes."""
    if callable(details := getattr(error, "errors", None)):
        return "; ".join(map(_pydantic_cause, details()))
    return str(error) or type(error).__name__


def _pydantic_cause(detail: dict[str, Any]) -> str:
    if cause := detail.get("ctx", {}).get("error"):
        return str(cause)
    field = ".".join(map(str, detail["loc"]))
    return f"{field}: {detail['msg']}"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status. Flags that are not ours go to vLLM.

    Without `argv` it reads the process's own arguments, and takes the process to end afterwards.
    """
    if argv is None:
        process.take_over()
    parser = make_parser()
    options, vllm_flags = parser.parse_known_args(argv)
    if vllm_flags and options.command in ("plugins", "check"):
        parser.error(f"unrecognized arguments: {' '.join(vllm_flags)}")
    _set_up_vllm(options.command, options.verbose or options.command in ("serve", "proxy"))
    try:
        with process.importing():
            from runner_core.cli import commands
        getattr(commands, options.command)(options, vllm_flags)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # stdout was closed, as by `head`; redirect it, or Python's flush at exit fails too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if options.verbose:
            raise
        print(f"runner-core: {_message(error)}", file=sys.stderr)
        return USAGE_ERROR
    return 0
