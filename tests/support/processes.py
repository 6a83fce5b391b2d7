"""Our commands and vLLM's, as a user runs them."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

BIN = Path(sys.executable).parent
TEST_ONLY = ("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_LOGGING_LEVEL", "RUNNER_PLATFORM")


def user_environment(**extra):
    return {**{name: value for name, value in os.environ.items() if name not in TEST_ONLY}, **extra}


def run(*command, cwd=None, **environment):
    command = [str(part) for part in command]
    return subprocess.run(
        command, cwd=cwd, env=user_environment(**environment), capture_output=True, text=True, timeout=900
    )


def runner_core(*arguments, **options):
    return run(BIN / "runner-core", *arguments, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_up(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


@contextmanager
def server(*command, **environment):
    """Yields the process and its port once it answers."""
    port = free_port()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env=user_environment(**environment),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 400
            while not is_up(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"the server did not start:\n{log.read()[-4000:]}")
                time.sleep(0.5)
            yield process, port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
