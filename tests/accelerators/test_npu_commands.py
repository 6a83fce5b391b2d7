"""The documented commands for Ascend, through real vLLM and real processes, on the emulated device."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import ascend
from ascend import wheel
from ascend.runtime import has_opened_the_device
from runner_core.bridge.commands import engine as commands
from support.checkpoints import tiny, with_tokenizer
from support.cluster import ENVIRONMENT, stats
from support.forking import ForkedServer
from support.oracle import logits_of, prompts
from support.processes import BIN, Server, reserved_port, run, runner_core
from support.ranks import apart, require_only_loopback

TESTS = Path(__file__).parents[1]
ON_ASCEND = {"PYTHONPATH": os.pathsep.join(map(str, [TESTS / "ascend/site", TESTS]))}
FLAGS = "--dtype", "bfloat16", "--max-model-len", "384", "--max-num-batched-tokens", "192", "--max-num-seqs", "2"
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}


@pytest.fixture(autouse=True)
def downloaded():
    wheel.contents()


def qwen():
    return with_tokenizer(tiny("qwen3", head_dim=128))


def serve(model, *flags, kind=Server, **environment):
    command = BIN / "runner-core", "serve", model, "--profile", "npu", "--served-model-name", "tiny", *FLAGS, *flags
    return kind(*command, **{**ENVIRONMENT, **ON_ASCEND, **environment})


def assert_answers_as_transformers(server, model, prompt):
    """In bfloat16 a near tie may go either way, so each token must only be among the likeliest."""
    extra = {"return_token_ids": True, "ignore_eos": True}
    answer = server.client.completions.create(model="tiny", prompt=prompt, temperature=0, extra_body=extra)
    tokens = answer.choices[0].token_ids
    logits = logits_of(model, prompt + tokens)[len(prompt) - 1 : -1]
    shortfall = logits.amax(1) - logits[torch.arange(16), tokens]
    assert shortfall.max() < 0.2 * logits.std()


def test_serve_with_speculation(tmp_path):
    (mine := tmp_path / "mine.toml").write_text("[plugins.ngram]\ntokens = 2\nmin_match = 1\nadaptive = false\n")
    with serve(qwen(), "--profile", "ngram", "--profile", mine, "--async-scheduling") as server:
        assert_answers_as_transformers(server.wait(), qwen(), prompts(150)[0])
        seen = stats(server)
        assert (seen["backend"], seen["graph_replays"] > 0, seen["drafted"] > 0) == ("npu", True, True)
        [engine] = [member for member in server.family() if has_opened_the_device(member.pid)]
        assert "EngineCore" in engine.name()
        assert any("resource_tracker" in " ".join(member.cmdline()) for member in server.family()), "it was forked"


@apart
def test_the_fork_guard_stops_a_server_whose_front_end_opened_the_device():
    """The front end is on the CPU's platform here, and so forks its engine."""
    select = commands.select

    def select_and_open(config):
        select(config)
        torch.empty(0).npu()

    ascend.install()
    commands.select = select_and_open
    with serve(qwen(), "--block-size", "128", kind=ForkedServer) as server:
        with pytest.raises(RuntimeError, match="did not start"):
            server.wait()
        server._log.seek(0)
        assert "Cannot re-initialize NPU in forked subprocess" in server._log.read()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--tensor-parallel-size", "2"]], ids=["one rank", "two ranks"])
def test_generate(flags):
    result = runner_core("generate", "hello", "--model", qwen(), "--profile", "npu", *FLAGS, *flags, **ON_ASCEND)
    assert result.returncode == 0, result.stderr
    assert "npu backend" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_python_spawns_its_engine_once_the_device_is_open(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import runner_core, torch, vllm\n"
        "if __name__ == '__main__':\n"
        "    arguments = runner_core.engine_args('npu', dtype='bfloat16', max_num_seqs=1, max_model_len=256)\n"
        "    torch.empty(0).npu()\n"
        f"    print(vllm.LLM({qwen()!r}, **arguments).collective_rpc('runner_stats')[0]['backend'])\n"
    )
    result = run(sys.executable, script, **ON_ASCEND)
    assert result.stdout.splitlines()[-1] == "npu", result.stderr[-4000:]


@pytest.mark.slow
def test_the_hardware_check():
    result = runner_core("check", "--backend", "npu", **ON_ASCEND)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "npu: passed"), result.stdout
    assert "| device | 1 x emulated Ascend |" in result.stdout
    assert "| model | 3 | 0 | 1 |" in result.stdout  # FP8 is skipped


def _pair(stack, model, *decode_flags):
    """A proxy before two servers. Mooncake moves the host's memory here, so its transport is TCP."""
    require_only_loopback()  # Mooncake listens on every interface
    bootstrap = str(reserved_port())

    def half(role, kv_role, *flags):
        transfer = {"kv_connector": "MooncakeConnector", "kv_connector_extra_config": {"mooncake_protocol": "tcp"}}
        flags += "--profile", f"pd-{role}", "--kv-transfer-config", json.dumps({**transfer, "kv_role": kv_role})
        return stack.enter_context(serve(model, *flags, VLLM_MOONCAKE_BOOTSTRAP_PORT=bootstrap)).wait()

    prefill, decode = half("prefill", "kv_producer"), half("decode", "kv_consumer", *decode_flags)
    addresses = "--prefill", f"{prefill.url},http://127.0.0.1:{bootstrap}", "--decode", decode.url
    return stack.enter_context(Server(BIN / "runner-core", "proxy", *addresses, **ENVIRONMENT)), prefill, decode


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
@apart
def test_disaggregation_over_mooncake(family):
    pytest.importorskip("mooncake.engine", exc_type=ImportError)
    model = qwen() if family == "qwen3" else with_tokenizer(tiny(family, **LATENT))
    with ExitStack() as stack:
        proxy, _, decode = _pair(stack, model)
        assert_answers_as_transformers(proxy.wait(), model, prompts(150)[0])
        assert stats(decode)["eager_steps"] == {}  # so it computed no prompt
