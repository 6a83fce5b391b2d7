"""Loads an Eagle head, and shares with the target what its checkpoint leaves out."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.eagle.utils import maybe_share_target_embed, share_target_lm_head

from runner_plugins.proposers.vllm_adapter import Load, load_head
from runner_strategies import DraftModule, Refusal


def load_draft(target: Any, config: Any, load: Load, **_: Any) -> DraftModule:
    head = load_head(target, config, load)
    id_map = getattr(head, "draft_id_to_target_id", None)  # of a reduced vocabulary
    maybe_share_target_embed(head, head.model, target.model)
    share_target_lm_head(head, target.lm_head, None, can_share=id_map is None)
    if id_map is not None and not (id_map.is_meta or id_map.any()):
        checkpoint = config.speculative_config.model
        raise Refusal(f"the checkpoint {checkpoint} has a reduced vocabulary, but lacks its d2t tensor")
    return DraftModule(head, features=lambda hidden, _: hidden)
