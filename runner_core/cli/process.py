"""Shortens the start and the end of a command's process.

Importing vLLM makes a great many objects that live until the end, and Python's garbage collector would walk them
again and again. What we do about it changes the whole process, so none of it happens until `take_over` is called.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# vLLM and xgrammar import these if they are installed, for kernels and data types of accelerators.
UNUSED_ON_A_CPU = "b12x", "ml_dtypes"

_is_ours = False


def take_over() -> None:
    """Declares that this process runs one command and then ends."""
    global _is_ours
    _is_ours = True
    atexit.register(gc.freeze)  # or Python collects garbage several times as it exits
    gc.unfreeze = lambda: None  # vLLM calls it when an engine stops, to free memory for the next one


@contextmanager
def importing() -> Iterator[None]:
    """Collects no garbage meanwhile, and keeps all that exists afterwards out of later collections."""
    if not _is_ours:
        yield
        return
    gc.disable()
    try:
        with _without_accelerator_imports():
            yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _without_accelerator_imports() -> Iterator[None]:
    """On a CPU, hides optional packages, and has `torch.compile` return functions as they are.

    vLLM decorates some functions with it, which imports torch's whole compiler. Later imports find everything.
    """
    if os.environ.get("RUNNER_PLATFORM") != "cpu":
        yield
        return
    hidden = [name for name in UNUSED_ON_A_CPU if name not in sys.modules]
    variables = {} if "TORCHDYNAMO_DISABLE" in os.environ else {"TORCHDYNAMO_DISABLE": "1"}
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in hidden:
            sys.modules.pop(name, None)
        for name in variables:
            os.environ.pop(name, None)
