"""Real prefill and decode servers behind our proxy."""

import json
import re
import time
import urllib.request
from contextlib import ExitStack, contextmanager

from attrs import frozen

from runner_core.proxy.local import OVER_LOOPBACK
from support.processes import BIN, KEY, Server, reserved_port

FLAGS = (
    *("--served-model-name", "tiny", "--dtype", "float32", "--block-size", "16", "--max-model-len", "256"),
    *("--max-num-seqs", "8", "--max-num-batched-tokens", "64"),
    "--async-scheduling",  # the harder case, and the default on accelerators
)
ENVIRONMENT = {**OVER_LOOPBACK, "VLLM_API_KEY": KEY, "VLLM_SERVER_DEV_MODE": "1", "OMP_NUM_THREADS": "1"}


def fetch(url, body=None):
    data = None if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    with urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=120) as response:
        return response.read().decode()


def all_stats(server):
    return json.loads(fetch(f"{server.url}/collective_rpc", {"method": "runner_stats"}))["results"]


def stats(server):
    return all_stats(server)[0]


def metric(server, name):
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", fetch(f"{server.url}/metrics"), re.MULTILINE)))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@frozen
class Cluster:
    proxy: Server
    prefill: Server
    decode: list


@contextmanager
def cluster(model, *flags, decoders=1, decode_flags=(), mooncake=False, kind=Server):
    """`kind` is `Server` or `ForkedServer`."""

    def serve(role, *own):
        if mooncake:
            transfer = {"kv_connector": "MooncakeConnector", "kv_connector_extra_config": {"mooncake_protocol": "tcp"}}
            kv_role = {"prefill": "kv_producer", "decode": "kv_consumer"}[role]
            own += "--kv-transfer-config", json.dumps({**transfer, "kv_role": kv_role})
        ports = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(reserved_port()), "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap)}
        command = BIN / "runner-core", "serve", model, "--profile", f"pd-{role}", *FLAGS, *flags, *own
        return stack.enter_context(kind(*command, **ENVIRONMENT, **ports))

    with ExitStack() as stack:
        bootstrap = reserved_port()
        prefill, decode = serve("prefill"), [serve("decode", *decode_flags) for _ in range(decoders)]
        addresses = ["--prefill", prefill.wait().url + (f",http://127.0.0.1:{bootstrap}" if mooncake else "")]
        addresses += [part for server in decode for part in ("--decode", server.wait().url)]
        proxy = stack.enter_context(
            kind(BIN / "runner-core", "proxy", *addresses, "--max-body-mib", "1", **ENVIRONMENT)
        )
        yield Cluster(proxy.wait(), prefill, decode)
