"""Starts servers on loopback. Each one stops when the `ExitStack` that it was given closes."""

import os
import subprocess
import sys
import time

from harness import LOCAL
from runner_core.proxy.local import free_ports, is_up

RUNNER_CORE = sys.executable, "-m", "runner_core"


def launch(stack, command, environment=None):
    [port] = free_ports(1)
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(
        subprocess.Popen(command, env={**os.environ, **LOCAL, **(environment or {})}, **quiet)
    )
    stack.callback(process.terminate)
    return process, f"http://127.0.0.1:{port}"


def address(launched):
    """Waits until a launched server is healthy, and returns its URL."""
    process, url = launched
    while not is_up(url):
        if process.poll() is not None:
            raise RuntimeError(f"this stopped; run it to see why: {process.args}")
        time.sleep(0.5)
    return url
