"""vLLM's recurrent kernels are in Triton, so they need no stand-in: its interpreter runs the real ones."""

import sys
from contextlib import nullcontext

import torch
import triton.language as tl
from torch.utils._pytree import tree_map_only
from triton.runtime.autotuner import Autotuner
from vllm.model_executor.layers.mamba.ops import mamba_ssm
from vllm.third_party.flash_linear_attention import ops
from vllm.third_party.flash_linear_attention.ops import chunk, chunk_delta_h, kda, layernorm_guard

from runner_backends.cuda.vllm_adapter import recurrence


def _in_float16(function):
    """The interpreter cannot multiply matrices of bfloat16."""

    def narrowed(tensor):
        return tensor.half() if tensor.dtype == torch.bfloat16 else tensor

    def call(*arguments, **keywords):
        arguments, own = tree_map_only(torch.Tensor, narrowed, (arguments, keywords))
        if own.get("state_dtype") == torch.bfloat16:
            own["state_dtype"] = torch.float16
        result = function(*arguments, **own)
        if "out" in own:
            keywords["out"].copy_(own["out"])
        return result

    return call


class _Counter(int):
    """A loop's counter is a tensor in a compiled kernel, and a plain integer in the interpreter."""

    def to(self, _):
        return int(self)


def _with_the_first_tuning(tuner, *arguments, **keywords):
    tuner.best_config = tuner.configs[0]
    return tuner.fn.run(*arguments, **keywords, **tuner.best_config.all_kwargs())


def interpret(patch, counted):
    patch(Autotuner, "run", _with_the_first_tuning)
    # The interpreter replaces Triton's functions, but not the names under which these modules keep them.
    for module in [module for name, module in sys.modules.items() if name.startswith(ops.__name__)]:
        for name in {"exp", "exp2", "log", "log2"} & set(vars(module)):
            patch(module, name, lambda x, name=name: getattr(tl, name)(x))
    patch(chunk_delta_h, "range", lambda *bounds: map(_Counter, range(*bounds)))
    patch(torch.accelerator, "device_index", lambda _: nullcontext())
    patch(layernorm_guard, "num_compute_units", lambda *_: 132)
    patch(mamba_ssm, "get_ssm_configs", lambda *_: None)  # the tuned ones are found by the GPU's name
    chunked = {"chunk_gated_delta_rule": chunk, "chunk_kda": kda, "mamba_chunk_scan_combined_varlen": recurrence}
    for name, owner in chunked.items():
        patch(owner, name, counted(name, _in_float16(getattr(owner, name))))
