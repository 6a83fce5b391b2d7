"""Which KV connector suits the device, and with which settings."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from vllm.config import KVTransferConfig
from vllm.platforms import current_platform

from runner_strategies import DevicePlatform, Refusal

KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# These take their transport from `mooncake_protocol`, and assume RDMA without it.
MOONCAKE_CONNECTORS = "MooncakeConnector", "MooncakePullConnector"


def device_platform() -> DevicePlatform:
    """The backend's description of the device. vLLM's own platforms have none, and get the defaults."""
    return getattr(type(current_platform), "description", DevicePlatform())


def default_connector(role: str) -> KVTransferConfig:
    """The connector of a prefill or decode server that names none. It works on the cache itself, with no host copy."""
    device = device_platform()
    if device.transfer_protocol:
        name, package, source = "MooncakeConnector", "mooncake", f"Mooncake built for {device.transfer_protocol}"
    else:
        name, package, source = "NixlConnector", "nixl", "the nixl extra"
    if find_spec(package) is None:
        raise Refusal(f"a prefill or decode server needs --kv-transfer-config, or {source} for the default")
    kv_role: Any = KV_ROLES[role]
    return KVTransferConfig(kv_connector=name, kv_role=kv_role)


def _connectors(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The fields of a connector's configuration, and of each that is nested in it."""
    yield fields
    for child in (fields.get("kv_connector_extra_config") or {}).get("connectors", ()):
        yield from _connectors(child)


def fit_connectors(transfer: KVTransferConfig | None, device: DevicePlatform) -> None:
    """On a device with a transport of its own, gives that transport to Mooncake, and refuses NIXL."""
    if transfer is None or device.transfer_protocol is None:
        return
    for fields in _connectors(vars(transfer)):
        name = str(fields.get("kv_connector"))
        if name.startswith("Nixl"):
            raise Refusal(
                f"{name} cannot be used here, since NIXL has no transport for {device.device_type} memory. "
                "Name MooncakeConnector, or leave --kv-transfer-config out"
            )
        if name in MOONCAKE_CONNECTORS:
            settings = fields.get("kv_connector_extra_config") or {}
            fields["kv_connector_extra_config"] = {"mooncake_protocol": device.transfer_protocol, **settings}
