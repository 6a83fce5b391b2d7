"""Our commands and vLLM's, as a user runs them."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil

from runner_core.proxy.local import is_up

KEY = "a-key-for-tests"
BIN = Path(sys.executable).parent
SITE = Path(__file__).parents[1] / "site"
TEST_ONLY = ("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_LOGGING_LEVEL", "RUNNER_PLATFORM", "TRITON_INTERPRET")
_reservations = []


def reserved_port():
    """A loopback port for a server that will start later. Until then, the system gives it to no other process.

    The socket that holds it never listens, so a server that also sets SO_REUSEADDR can bind the port.
    """
    _reservations.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def user_environment(**extra):
    if "PYTHONPATH" in extra and "PYTHONPATH" in os.environ:  # which may hold the older vLLM
        extra["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    return {**{name: value for name, value in os.environ.items() if name not in TEST_ONLY}, **extra}


def run(*command, cwd=None, **environment):
    command = [str(part) for part in command]
    return subprocess.run(
        command, cwd=cwd, env=user_environment(**environment), capture_output=True, text=True, timeout=900
    )


def runner_core(*arguments, **options):
    return run(BIN / "runner-core", *arguments, **options)


class Server:
    """Starts at once, so that several can import vLLM side by side."""

    def __init__(self, *command, **environment):
        self.port = reserved_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = self._start([*map(str, command), "--port", str(self.port)], environment)

    def _start(self, command, environment):
        return subprocess.Popen(
            command, env=user_environment(**environment), stdout=self._log, stderr=self._log, process_group=0
        )

    def wait(self):
        deadline = time.monotonic() + 400
        while not is_up(self.url):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the server did not start")
            time.sleep(0.3)
        return self

    def family(self):
        return [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]

    def listens_on(self):
        sockets = [connection for member in self.family() for connection in member.net_connections()]
        return {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"}

    @contextmanager
    def frozen(self, part="all"):
        """Stops all of the server's processes, only its "front end", or only the "engine" behind that."""
        front_end, *engine = self.family()
        members = {"all": [front_end, *engine], "front end": [front_end], "engine": engine}[part]
        for member in members:
            member.suspend()
        try:
            yield
        finally:
            for member in members:
                member.resume()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.seek(0)
        print(self._log.read()[-6000:])  # pytest shows it if the test failed
        self._log.close()
