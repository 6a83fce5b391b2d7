"""llama.cpp as a contestant. It calls libllama as `llama-batched-bench` does, but keeps caches between turns."""

import ctypes
import importlib
import os
import sys
import time
from functools import cache
from types import ModuleType

import numpy as np

CACHE_TOKENS = 8192  # holds any of the workloads
PADDING = 256  # llama.cpp rounds a request's cache up to a multiple of this


def _import_bindings(folder):
    """Imports only llama-cpp-python's ctypes layer. The rest of that package has more dependencies."""
    package = sys.modules["llama_cpp"] = ModuleType("llama_cpp")
    package.__path__ = [folder]
    return importlib.import_module("llama_cpp.llama_cpp")


class Context:
    """One `llama_context`, in which each request has a cache of its own, with room for `tokens`."""

    def __init__(self, api, model, tokens, flash_attention, ubatch):
        params = api.llama_context_default_params()
        params.n_seq_max = CACHE_TOKENS // tokens
        params.n_ctx = params.n_batch = params.n_seq_max * tokens
        params.n_ubatch = ubatch
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        params.flash_attn_type = int(flash_attention)
        self._api, self._context = api, api.llama_init_from_model(model, params)
        if not self._context:
            raise RuntimeError("llama.cpp could not make a context")
        self._batch = api.llama_batch_ext_init(self._context)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def clear(self):
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def forward(self, tokens_by_request, start=0, all_logits=False):
        """Runs tokens from position `start`. Returns the logits of each request's last token, or of all tokens."""
        api, batch, outputs = self._api, self._batch, []
        api.llama_batch_ext_clear(batch)
        for request, tokens in enumerate(tokens_by_request):
            for offset, token in enumerate(tokens):
                index = api.llama_batch_ext_add_token(batch, request, token)
                api.llama_batch_ext_set_pos(batch, index, ctypes.byref(api.llama_pos(start + offset)))
                if all_logits or offset == len(tokens) - 1:
                    api.llama_batch_ext_set_output_logits(batch, index, True)
                    outputs.append(index)
        if status := api.llama_process(self._context, api.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama_process returned {status}")
        return [np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, i), [self._vocabulary]) for i in outputs]

    def greedy(self, tokens_by_request, start=0):
        return [[int(logits.argmax())] for logits in self.forward(tokens_by_request, start)]

    def save(self, request):
        state = (ctypes.c_uint8 * self._api.llama_state_seq_get_size(self._context, request))()
        self._api.llama_state_seq_get_data(self._context, state, len(state), request)
        return state

    def restore(self, request, state):
        if not self._api.llama_state_seq_set_data(self._context, state, len(state), request):
            raise RuntimeError("llama.cpp could not restore a request's cache")


class LlamaCpp:
    """Has the methods that workload.py describes. A setting gives `weights`, `flash_attention` and `ubatch`."""

    def __init__(self, files, bindings):
        self._api, self._files = _import_bindings(bindings), files
        self._api.llama_backend_init()
        self._model, self._context = cache(self._load), cache(self._new_context)
        self._states = {}  # by prompt and `flash_attention`, which changes the cache's layout

    def _load(self, weights):
        params = self._api.llama_model_default_params()
        # The system may drop a mapped file's pages while other engines take their turns.
        params.load_mode = self._api.LLAMA_LOAD_MODE_NONE
        if not (model := self._api.llama_model_load_from_file(self._files[weights].encode(), params)):
            raise RuntimeError(f"llama.cpp could not load {self._files[weights]}")
        return model

    def _new_context(self, tokens, weights, flash_attention, ubatch):
        context = Context(self._api, self._model(weights), tokens, flash_attention, ubatch)
        context.forward([range(64)])  # a warm-up, with enough tokens to read in nearly every expert
        return context

    def _empty_context(self, prompts, setting):
        context = self._context((len(prompts[0]) // PADDING + 1) * PADDING, **setting)
        context.clear()
        return context

    def prefill(self, prompts, **setting):
        context = self._empty_context(prompts, setting)
        started = time.perf_counter()
        context.greedy(prompts)
        seconds = time.perf_counter() - started
        for request, prompt in enumerate(prompts):
            self._states[*prompt, setting["flash_attention"]] = context.save(request)
        return sum(map(len, prompts)) / seconds

    def decode(self, prompts, steps, **setting):
        keys = [(*prompt[:-1], setting["flash_attention"]) for prompt in prompts]
        for key in keys:
            if key not in self._states:
                self.prefill([key[:-1]], **setting)
        context, start = self._empty_context(prompts, setting), len(prompts[0])
        for request, key in enumerate(keys):
            context.restore(request, self._states[key])
        tokens = context.greedy([prompt[-1:] for prompt in prompts], start - 1)
        started = time.perf_counter()
        for position in range(start, start + steps):
            tokens = context.greedy(tokens, position)
        return len(prompts) * steps / (time.perf_counter() - started)

    def perplexity(self, prompts, **setting):
        losses = []
        for prompt in prompts:
            rows = self._empty_context([prompt], setting).forward([prompt], all_logits=True)
            for logits, token in zip(rows[:-1], prompt[1:], strict=True):
                losses.append(np.log(np.exp(logits - (top := logits.max())).sum()) + top - logits[token])
        return float(np.exp(np.mean(losses, dtype=float)))

    def weight_bytes(self, weights, **_):
        return self._api.llama_model_size(self._model(weights))
