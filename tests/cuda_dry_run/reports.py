"""What the tests ask of a dry run. Each report is made in a process of its own, and is plain data."""

import functools
import traceback
from unittest import mock

import torch
import triton

from cuda_dry_run.ledger import LEDGER
from cuda_dry_run.models import DEPLOYMENTS
from cuda_dry_run.serving import start
from runner_backends.cuda import CudaBackend
from runner_strategies import Refusal
from support.engines import greedy, load_class_here
from support.families import every_kind_of_layer, families, tiny_config
from vllm_kernels import all_to_all


def serve(deployment, **flags):
    """The launches of some typical steps, and the faults of those and of many others."""
    server = start(deployment, **flags)
    steps = {"prefill": server.steps_of(1, 300)[0], "long prefill": server.steps_of(1, 1500)[0]}
    for requests in (1, 64):
        for sampling in ("greedy", "sampled", "penalties and logprobs", "truncated"):
            steps[f"{requests} {sampling}"] = server.steps_of(requests, 2, sampling)[-2]
    server.serve_a_mix(30)
    block_size = server.engine.llm.llm_engine.vllm_config.cache_config.block_size
    return {"steps": steps, "faults": LEDGER.faults, "stats": server.engine.stats, "block_size": block_size}


def serve_family(family):
    """What goes wrong with a tiny model of the family. On CUDA, some of vLLM's classes take paths of their own."""
    config = tiny_config(family, **every_kind_of_layer(family))
    DEPLOYMENTS[family] = config.to_diff_dict() | {"architectures": [families()[family]], "dtype": "bfloat16"}, {}
    load_class_here(families()[family], "TransformersForCausalLM", "TransformersMoEForCausalLM")
    try:
        server = start(family, max_model_len=128, max_num_seqs=4)
        for length in (2, 100):
            server.add(length, vocab=config.vocab_size)
        server.engine.drain()
    except Exception:
        return [traceback.format_exc()]
    return [fault for fault in LEDGER.faults if not fault.startswith("late compile")]


@triton.jit
def _new_kernel(x):
    pass


# Each acts on the hidden states in the middle of a step.
PLANTED = {
    "nothing": lambda x: x[:, x.new_zeros(1, dtype=torch.long)].fill_(1),
    "item": lambda x: x[0, 0].item(),
    "int": lambda x: int(x[0, 0]),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x[0].tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "bincount": lambda x: x[0].long().bincount(),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "scalar": lambda x: x.__setitem__((0, 0), 1.0),
    "list": lambda x: x[[0]],
    "pageable": lambda x: torch.ones(4).to(x.device, non_blocking=True),
    "constant": lambda x: torch.tensor([1.0], device=x.device),
    "compile": lambda x: _new_kernel[(1,)](x),
    "schema": lambda x: torch.ops._C.rms_norm(x, x, x[0]),
    "host operand": lambda x: torch.ops._C.rms_norm(x, x, torch.ones(4), 1e-6),
}


def plant_faults():
    """What the dry run says of each planted fault."""
    server = start("qwen3", enforce_eager=True)
    path, found = server.engine.runner.target, {}

    def run_with(plant, batch, run=path.run):
        output = run(batch)
        try:
            plant(output.hidden)
        except RuntimeError as error:
            LEDGER.faults.append(f"error: {error}")
        return output

    for name, plant in PLANTED.items():
        LEDGER.faults = found[name] = []
        path.run = functools.partial(run_with, plant)
        server.steps_of(1, 3)
    return found


def cache_a_gain():
    """The error if expanded attention converts a gain on first use. That is in the capture that measures memory."""
    gain = functools.cache(lambda dtype, device: torch.ones(1, device=device).to(dtype))

    def attention(backend, query, *operands, attend=CudaBackend.attention):
        return attend(backend, query * gain(query.dtype, query.device), *operands)

    with mock.patch.object(CudaBackend, "attention", attention):
        try:
            start("deepseek_v3").steps_of(1, 1500)
        except Refusal as refusal:
            return str(refusal)


def serve_with_deepep():
    """Prefill context parallelism gives each rank its own tokens, without the several engines of data parallelism."""
    all_to_all.install_libraries()
    layout = {"tensor_parallel_size": 1, "prefill_context_parallel_size": 8, "all2all_backend": "deepep_low_latency"}
    balancing = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 8}}
    return serve("deepseek_v3", **layout, **balancing) | {"dispatches": sorted(set(all_to_all.SENT))}


def offload():
    """The tokens that come back after the GPU's cache has lost them, and whose code copies them."""
    server = start("qwen3", kv_offloading_size=0.05, block_size=16)
    prompt = list(range(100))
    server.engine.generate([prompt], greedy(2))
    server.engine.forget_prefixes()
    [output] = server.engine.generate([prompt], greedy(2))
    copier = type(server.engine.worker._connector._connector.connector_worker.worker)
    return {"cached": output.num_cached_tokens, "copier": copier.__module__, "faults": LEDGER.faults}


REPORTS = {
    **{name: functools.partial(serve, name) for name in DEPLOYMENTS},
    "deepseek_v3_deepep": serve_with_deepep,
    "offload": offload,
    "qwen3_eager": functools.partial(serve, "qwen3", enforce_eager=True),
    "deepseek_v3_eager": functools.partial(serve, "deepseek_v3", enforce_eager=True),
    "qwen3_awq_fp8_cache": functools.partial(serve, "qwen3_awq", kv_cache_dtype="fp8"),
    "qwen3_int4_int8_cache": functools.partial(
        serve, "qwen3", profile={"weights": {"quantize": "int4"}}, kv_cache_dtype="int8_per_token_head"
    ),
    "deepseek_v3_fp8_cache": functools.partial(serve, "deepseek_v3", kv_cache_dtype="fp8", enforce_eager=True),
    "deepseek_v32_fp8_cache": functools.partial(serve, "deepseek_v32", kv_cache_dtype="fp8"),
    "gpt_oss_16_bit": functools.partial(serve, "gpt_oss_16_bit", enforce_eager=True),
    "planted": plant_faults,
    "cached_gain": cache_a_gain,
}
