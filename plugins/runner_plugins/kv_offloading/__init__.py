"""The `kv_offloading` plugin. vLLM's connector decides what is kept, and `store` holds it."""

from runner_strategies import Plugin


class KVOffloading(Plugin):
    """Keeps blocks of the KV cache in host memory, from where an evicted prefix comes back."""

    role = "feature"
    vllm_adapter = "runner_plugins.kv_offloading.vllm_adapter"
    host_bytes = 0  # on this rank; the adapter sets it

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "kv_offloading"

    def scratch_bytes(self) -> int:
        """Where the device is the host, the store takes memory that the cache would otherwise get."""
        return self.host_bytes if self.backend.shares_host_memory else 0
