from runner_strategies import Plugin


class Experts(Plugin):
    """Runs mixture-of-experts layers on the backend, and gathers the tokens of all ranks for them."""

    role = "feature"
    vllm_adapter = "runner_plugins.layers.experts.vllm_adapter"
