"""The `dense_layers` plugin. The adapter does all its work."""

from runner_strategies import Plugin


class DenseLayers(Plugin):
    """Runs linear layers, embeddings, norms, activations and rope on the backend."""

    role = "feature"
    vllm_adapter = "runner_plugins.layers.dense.vllm_adapter"
