"""The `weight_transfer` plugin. The adapter does all its work."""

from runner_strategies import Plugin


class WeightTransfer(Plugin):
    """Receives new weights from a trainer, through one of vLLM's transfer engines."""

    role = "feature"
    vllm_adapter = "runner_plugins.training.weight_transfer.vllm_adapter"

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "weight_transfer"
