"""Loads an Eagle head, and shares with the target what its checkpoint leaves out."""

from functools import partial
from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu.spec_decode.eagle.utils import maybe_share_target_embed, share_target_lm_head

from runner_plugins.proposers.eagle.idle_pass import fill_cache
from runner_plugins.proposers.vllm_adapter import Load, hidden_input, load_head
from runner_strategies import DraftModule, DraftPass, ModelProposer, Refusal


def load_sharing(target: Any, config: Any, load: Load) -> Any:
    """The head, with the target's embedding and output layer where it has none of its own."""
    head = load_head(target, config, load)
    id_map = getattr(head, "draft_id_to_target_id", None)  # of a reduced vocabulary
    maybe_share_target_embed(head, head.model, target.model)
    share_target_lm_head(head, target.lm_head, None, can_share=id_map is None)
    if id_map is not None and not (id_map.is_meta or id_map.any()):
        checkpoint = config.speculative_config.model
        raise Refusal(f"the checkpoint {checkpoint} has a reduced vocabulary, but lacks its d2t tensor")
    return head


def load_draft(target: Any, config: Any, load: Load, plugin: Any = None, **_: Any) -> DraftModule:
    head, passes = load_sharing(target, config, load), []
    attention = [module for module in head.modules() if isinstance(module, Attention)]  # a latent head has none
    if attention and isinstance(plugin, ModelProposer):
        hidden, plugin.idle_pass = hidden_input(plugin), 1
        passes = [DraftPass(head, hidden), DraftPass(partial(fill_cache, head, attention[-1]), hidden, query_len=1)]
    return DraftModule(head, features=lambda hidden, _: hidden, passes=passes)
