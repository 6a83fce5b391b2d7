"""Connectors that use files, and the decode side's profile."""

from vllm.config import KVTransferConfig


def connector(folder, role, name="LayerByLayer", nesting=0, **settings):
    own = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": {"shared_storage_path": str(folder)}}
    if name != "ExampleConnector":
        own["kv_connector_module_path"] = "fixture_connectors"
    for _ in range(nesting):
        own = {"kv_connector": "MultiConnector", "kv_role": role, "kv_connector_extra_config": {"connectors": [own]}}
    return KVTransferConfig(**own, **settings)


def decode_profile(profile, classify=("pd_recompute", "decode")):
    strategies = {**profile["strategies"], "classify": list(classify)}
    return {**profile, "strategies": strategies, "disaggregation": {"role": "decode"}}
