"""Starts a prefill server and a decode server on this machine."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from runner_core.profile.reading import load_profile
from runner_core.profile.schema import Profile
from runner_core.proxy.upstream import Server
from runner_strategies import Refusal

OVER_LOOPBACK = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}


def free_ports(count: int) -> list[int]:
    """Returns distinct loopback ports that are free at this moment."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _profile_for_role(profile: Profile, role: str) -> dict[str, Any]:
    """Returns the user's profile, completed from the built-in profile for a "prefill" or "decode" server."""
    return load_profile([f"pd_{role}", profile.as_data(), {"disaggregation": {"role": role}}]).as_data()


def is_up(url: str) -> bool:
    """Whether the server passes its health check. Any HTTP proxy in the environment is bypassed."""
    with (
        suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5),
    ):
        return True
    return False


@contextmanager
def local_pair(model: str, profile: Profile, flags: Sequence[str]) -> Iterator[list[Server]]:
    """Starts both servers, yields them once they are healthy, and stops them on exit.

    Each server gets half of the cores, because threads that spin at a barrier are very slow when they share a core.
    """
    ports = free_ports(4)  # two for HTTP, and two for NIXL's side channels
    threads = max((os.cpu_count() or 1) // 2, 1)
    servers = [Server(f"http://127.0.0.1:{port}") for port in ports[:2]]
    processes = {}
    with ExitStack() as stack:
        for role, port, side_port in zip(("prefill", "decode"), ports[:2], ports[2:], strict=True):
            extra = json.dumps({"runner_profile": _profile_for_role(profile, role)})
            command = "-m", "runner_core", "serve", model, "--port", str(port), "--additional-config", extra, *flags
            defaults = {**OVER_LOOPBACK, "OMP_NUM_THREADS": str(threads)}
            environment = {**defaults, **os.environ, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port)}
            processes[role] = stack.enter_context(subprocess.Popen([sys.executable, *command], env=environment))
            stack.callback(processes[role].terminate)
        while not all(is_up(server.url) for server in servers):
            for role, process in processes.items():
                if process.poll() is not None:
                    raise Refusal(f"the {role} server stopped; its message is above")
            time.sleep(0.5)
        yield servers
