"""Logits processors that are written for vLLM's interface alone."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


def favoured(text, prompt_len, vocab_size):
    """A token that depends on the whole text."""
    return (sum(text) + 7 * len(text) + prompt_len) % vocab_size


class Favouring(LogitsProcessor):
    """Adds a request's `bonus` to the favoured token. With `fail_at`, it raises at that length."""

    def __init__(self, vllm_config, req_states):
        self.states, self.settings = req_states, {}

    def add_request(self, req_idx, sampling_params):
        self.settings[req_idx] = settings = sampling_params.extra_args or {}
        if settings.get("fail_at") == 0:
            raise KeyError("at once")
        return "bonus" in settings

    def apply(self, logits, ctx):
        states, result = self.states, logits.clone()
        for index, row in enumerate(ctx.expanded_idx_mapping.tolist()):
            if "bonus" not in (settings := self.settings[row]):
                continue
            drafts = int(ctx.expanded_local_pos[index])
            text = states.all_token_ids.gpu[row, : states.total_len.gpu[row]].tolist()
            text += ctx.input_ids[index + 1 - drafts : index + 1].tolist()
            assert (len(text), text[-1]) == (ctx.pos[index] + 1, ctx.input_ids[index])
            if len(text) == settings.get("fail_at"):
                logits.fill_(torch.nan)  # which must not reach the other requests
                raise KeyError("later")
            result[index, favoured(text, states.prompt_len.np[row], states.vocab_size)] += settings["bonus"]
        return result
