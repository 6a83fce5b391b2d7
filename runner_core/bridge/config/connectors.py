"""Which KV connector suits the device, and with which settings."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.platforms import current_platform

from runner_core.bridge.config.features import Feature, Features
from runner_strategies import DevicePlatform, Refusal

KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# These take their transport from `mooncake_protocol`, and assume RDMA without it.
MOONCAKE_CONNECTORS = "MooncakeConnector", "MooncakePullConnector"
OFFLOADING, SIMPLE_OFFLOADING = "OffloadingConnector", "SimpleCPUOffloadConnector"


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


def _connector_names(transfer: KVTransferConfig | None) -> list[str | None]:
    return [fields.get("kv_connector") for fields in _connectors(vars(transfer))] if transfer else []


def offloading_features(config: VllmConfig) -> Features:
    cache, names = config.cache_config, set(_connector_names(config.kv_transfer_config)) - {None}
    has_size = cache.kv_offloading_size is not None
    yield Feature("kv_offloading", "KV offloading (--kv-offloading-size)", has_size or OFFLOADING in names)
    is_simple = SIMPLE_OFFLOADING in names or (
        has_size and cache.kv_offloading_backend == "native" and envs.VLLM_USE_SIMPLE_KV_OFFLOAD
    )
    yield Feature(
        "simple_kv_offloading",
        f"{SIMPLE_OFFLOADING} (VLLM_USE_SIMPLE_KV_OFFLOAD) on this device",
        is_simple and not current_platform.is_cuda(),
    )
    yield Feature(
        "kv_offloading_with_connector",
        f"--kv-offloading-size beside another connector, which vLLM would replace; nest both that and {OFFLOADING} "
        "in a MultiConnector",
        has_size and names - {OFFLOADING, SIMPLE_OFFLOADING, "LMCacheMPConnector"},
    )


def works_layer_by_layer(transfer: KVTransferConfig | None) -> bool:
    """Whether a connector may do something for each layer. One that we do not know counts as such."""

    def may(name: str, settings: dict[str, Any]) -> bool:
        if name in MOONCAKE_CONNECTORS:
            return settings.get("transfer_mode") == "layerwise"
        return not name.startswith("Nixl") and name not in (OFFLOADING, SIMPLE_OFFLOADING, "MultiConnector")

    return transfer is not None and any(
        may(str(fields.get("kv_connector")), fields.get("kv_connector_extra_config") or {})
        for fields in _connectors(vars(transfer))
    )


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
