"""The `experts` plugin. The adapter converts the layers, and `slots` says which rank holds which experts."""

from runner_strategies import Plugin


class Experts(Plugin):
    """Runs mixture-of-experts layers on the backend. A dispatch plugin brings them the tokens of other ranks."""

    role = "feature"
    vllm_adapter = "runner_plugins.layers.experts.vllm_adapter"
