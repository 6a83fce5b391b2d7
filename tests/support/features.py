"""For the matrix: how each feature is turned on, and what shows that it works in an engine."""

import torch

from fixture_processors import favoured
from support.adapters import adapter
from support.checkpoints import VOCAB
from support.engines import greedy
from support.oracle import assert_matches, assert_rounds_like, prompts, reference_model
from support.rounded_cache import with_rounded_cache
from support.routing import assert_routed_alike

OWN_PROMPTS = prompts(70, 9, seed=1)  # no connector has these


class Feature:
    """None, and the base of the others."""

    def __init__(self, oracle, cell):
        self.oracle, self.cell = oracle, cell

    @property
    def flags(self):
        return {}

    def before(self, e):
        """Runs before the cell's usual requests."""

    def check(self, e, outputs):
        """Runs after them, and is given their outputs."""

    def assert_right(self, oracle, outputs):
        if (kind := self.cell["KV cache"]) == "auto":
            assert_matches(oracle, outputs)
        else:
            assert_rounds_like(with_rounded_cache(oracle, kind), oracle, outputs)


class LoRA(Feature):
    @property
    def flags(self):
        return {"enable_lora": True}

    def check(self, e, outputs):
        own = adapter(self.oracle)
        *adapted, bare = e.generate(
            [*OWN_PROMPTS, OWN_PROMPTS[0]], greedy(8), lora_request=[own.request()] * 2 + [None]
        )
        self.assert_right(own.oracle.get_base_model(), adapted)
        outputs.append(bare)


class PromptEmbeddings(Feature):
    @property
    def flags(self):
        return {"enable_prompt_embeds": True}

    def check(self, e, outputs):
        embed = reference_model(self.oracle).get_input_embeddings()
        given = e.generate([{"prompt_embeds": embed(torch.tensor(each)).detach()} for each in OWN_PROMPTS], greedy(8))
        for output, tokens in zip(given, OWN_PROMPTS, strict=True):
            output.prompt_token_ids = tokens
        self.assert_right(self.oracle, given)


class LogitsProcessor(Feature):
    @property
    def flags(self):
        return {"logits_processors": ["fixture_processors:Favouring"]}

    def check(self, e, outputs):
        for prompt, answer in zip(
            OWN_PROMPTS, e.tokens(OWN_PROMPTS, greedy(8, extra_args={"bonus": 100})), strict=True
        ):
            assert answer == [favoured(prompt + answer[:length], len(prompt), VOCAB) for length in range(8)]


class SleepAndReload(Feature):
    """vLLM lets only some connectors sleep, so beside one the weights are only reloaded."""

    @property
    def flags(self):
        return {"enable_sleep_mode": not (self.cell["PD"] or self.cell["offloading"])}

    def before(self, e):
        if self.flags["enable_sleep_mode"]:
            e.sleep_and_wake(2)
        e.on_ranks("reload_weights")


class RoutedExperts(Feature):
    @property
    def flags(self):
        return {"enable_return_routed_experts": True}

    def check(self, e, outputs):
        """A cache that rounds would flip near ties."""
        if self.cell["KV cache"] == "auto":
            assert_routed_alike(self.oracle, outputs)
        assert all(output.outputs[0].routed_experts.any() for output in outputs)


FEATURES = {
    "LoRA": LoRA,
    "prompt embeddings": PromptEmbeddings,
    "logits processor": LogitsProcessor,
    "sleep and reload": SleepAndReload,
    "routed experts": RoutedExperts,
}
