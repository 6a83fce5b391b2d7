from runner_strategies import ModelProposer


class LongEagle(ModelProposer):
    """Drafts up to 12 tokens with an Eagle checkpoint."""

    vllm_method = "eagle"  # vLLM configures the draft model, and reserves cache slots, as for this method
    vllm_adapter = "runner_plugins.proposers.eagle.vllm_adapter"  # loads it
    max_drafts = 12
