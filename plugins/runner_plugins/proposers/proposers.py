from typing import Any

from attrs import frozen

from runner_plugins.proposers.loop import ModelProposer
from runner_strategies import ModelTraits, ProposerOptions, Refusal


@frozen
class CheckpointOptions(ProposerOptions):
    model: str = ""  # a folder or a Hugging Face name


class FromCheckpoint(ModelProposer):
    Options = CheckpointOptions

    @classmethod
    def vllm_settings(cls, options: CheckpointOptions) -> dict[str, Any]:
        return super().vllm_settings(options) | ({"model": options.model} if options.model else {})


class MTP(ModelProposer):
    """Drafts with the multi-token prediction layer that a DeepSeek checkpoint carries."""

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        self.require_equal("hidden size", draft.hidden_size, target.hidden_size)
        if (layers := draft.config.get("num_nextn_predict_layers")) != 1:
            raise Refusal(f"mtp needs a checkpoint with num_nextn_predict_layers = 1, but {draft.name} has {layers}")


class Eagle(FromCheckpoint):
    """Drafts with a head that continues the target's last hidden state."""

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        self.require_equal("hidden size", draft.hidden_size, target.hidden_size)


class Eagle3(FromCheckpoint):
    """Drafts with a head that reads several of the target's layers, and may have a reduced vocabulary."""

    def check_fit(self, draft: ModelTraits, target: ModelTraits) -> None:
        super().check_fit(draft, target)
        width = draft.config.get("target_hidden_size") or draft.hidden_size
        self.require_equal("input's hidden size", width, target.hidden_size)
