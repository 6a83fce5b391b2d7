"""The `eagle` proposer. The adapter loads its head, and `idle_pass` shortens a step without drafts."""

from runner_strategies import ModelProposer, ModelTraits


class Eagle(ModelProposer):
    """Drafts with a head that continues the target's last hidden state."""

    vllm_method = "eagle"
    vllm_adapter = "runner_plugins.proposers.eagle.vllm_adapter"

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        self.require_equal("hidden size", draft.hidden_size, target.hidden_size)
