"""What is refused at start-up, and how memory is shared out."""

import ctypes
import mmap
from pathlib import Path

import pytest
import torch
from vllm import LLM, AsyncEngineArgs
from vllm.distributed import get_tp_group
from vllm.utils.argparse_utils import FlexibleArgumentParser

import runner_core
from runner_backends.cpu import library
from support.checkpoints import tiny
from support.engines import TINY, Engine, engine, load_class_here, refused
from support.oracle import assert_matches, prompts
from support.quantized import rewritten


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "KV cache in fp8_e5m2"),
        ({"compilation_config": {"mode": 3}}, "torch.compile"),
        ({"cpu_offload_gb": 1}, "offloading"),
        ({"kv_cache_memory_bytes": 1 << 50}, "asks for .* are free"),
        ({"gpu_memory_utilization": 1e-6}, "no memory is left for the KV cache within --gpu-memory-utilization"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_unsupported_flags(flags, message):
    refused(message, tiny("llama"), **flags)


def test_profile_and_flags_that_disagree():
    refused(
        "--enforce-eager and graph.mode", tiny("llama"), {"graph": {"mode": "full_decode_only"}}, enforce_eager=True
    )


def test_no_attention_plugin_serves_the_model():
    refused(r"strategies.attention = \[\] serves LlamaForCausalLM", tiny("llama"), {"strategies": {"attention": []}})


def test_a_misspelt_hook_names_its_plugin():
    refused("plugin 'misspelt'.*clasify", tiny("llama"), {"strategies": {"classify": "misspelt"}})


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("model.layers.1.mlp.down_proj.weight", "layers.1.mlp.down_proj.weight"),
        ("model.layers.0.self_attn.k_proj.weight", "layers.0.self_attn.qkv_proj.weight"),
        ("model.norm.weight", "model.norm.weight"),
        ("lm_head.weight", "lm_head.weight"),
    ],
)
def test_a_missing_tensor_is_named(tensor, message):
    refused(message, rewritten(tiny("llama"), lambda tensors: tensors.pop(tensor)))


def test_without_built_kernels_it_says_so_and_runs_on_reference(monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    library._open.cache_clear()
    refused("CPU kernels were not built", tiny("llama"), {"backend": "cpu"})
    with engine(tiny("llama")) as e:
        assert_matches(tiny("llama"), e.generate(prompts(5)))
        assert e.stats["backend"] == "reference"
        assert "were not built" in e.runner.selection.decisions[0].reason


@pytest.mark.parametrize("how", ["additional_config", "environment", "enforce_eager"])
def test_worker_cls_alone_takes_a_profile(how, monkeypatch):
    options = {"additional_config": {"additional_config": {"runner_profile": "eager"}}, "enforce_eager": {how: True}}
    if how == "environment":
        monkeypatch.setenv("RUNNER_PROFILE", "eager")
    load_class_here("LlamaForCausalLM")
    llm = LLM(tiny("llama"), worker_cls="runner_core.Worker", skip_tokenizer_init=True, **TINY, **options.get(how, {}))
    try:
        e = Engine(llm)
        assert_matches(tiny("llama"), e.generate(prompts(5)))
        assert set(e.stats["eager_steps"]) == {"graphs_off"}
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_engine_args_embeds_the_profile_and_keeps_the_callers_own(tmp_path):
    (path := tmp_path / "mine.toml").write_text("[graph]\nsizes = [3]\n")
    arguments = runner_core.engine_args(path, additional_config={"theirs": 1}, seed=4)
    path.unlink()
    with engine(tiny("llama"), arguments["additional_config"]["runner_profile"]) as e:
        assert [shape.requests for shape in e.runner.target.graphs if not shape.mixed] == [3]
    assert (arguments["seed"], arguments["additional_config"]["theirs"]) == (4, 1)


@pytest.mark.parametrize(("flags", "overlapped"), [([], False), (["--async-scheduling"], True)])
def test_a_server_on_the_cpu_schedules_ahead_only_if_asked(flags, overlapped):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", tiny("llama"), "--skip-tokenizer-init", *flags])
    config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
    assert config.scheduler_config.async_scheduling is overlapped


def test_the_caches_pages_are_mapped_before_the_first_request():
    with engine(tiny("llama"), kv_cache_memory_bytes=16 << 20, poison=False) as e:
        storage = e.worker._access.pages[0].untyped_storage()
        mapped = (ctypes.c_ubyte * (storage.nbytes() // mmap.PAGESIZE))()
        span = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(len(mapped) * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(*span, mapped) == 0
    assert len(mapped) > 100
    assert all(page & 1 for page in mapped)


def test_the_cache_gets_what_a_share_of_memory_leaves():
    with engine(tiny("llama"), gpu_memory_utilization=0.01, poison=False) as e:
        memory, total = e.stats["memory"], e.runner.selection.backend.memory().total
    assert min(memory[key] for key in ("weights", "graphs", "activations", "logits")) > 0
    taken = sum(memory.values()) - memory["weight_copies"]  # which are among the weights
    assert 0 <= total * 0.01 - taken < 2 * 16 * 2 * 32 * 4  # less than a block


def test_a_lone_rank_keeps_one_polling_thread_and_its_groups_still_answer():
    def polling():
        return sum(path.read_text().startswith("gloo_tcp_loop") for path in Path("/proc/self/task").glob("*/comm"))

    before = polling()
    with engine(tiny("llama")):
        assert polling() <= before + 1
        gathered = [None]
        torch.distributed.all_gather_object(gathered, {"own": 7}, get_tp_group().cpu_group)
        assert gathered == [{"own": 7}]
