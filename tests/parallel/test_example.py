"""The example distribution, installed as a stranger's would be."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.checkpoints import tiny, with_tokenizer
from support.cluster import ENVIRONMENT, FLAGS, all_stats, fetch
from support.int4 import grouped_int4
from support.oracle import logits_of
from support.processes import BIN, Server, run, runner_core

EXAMPLE = Path(__file__).parents[2] / "plugins/example"
NAMES = ["short_tails", "metered_gqa", "longest_first", "checked_inputs", "bigram"]
HOOKS = ["classify", "build_metadata", "split", "update_graph", "propose"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    flags = "--python", sys.executable, "--no-deps", "--no-build-isolation", "--target", folder / "site"
    installed = run(BIN / "uv", "pip", "install", *flags, source)
    assert installed.returncode == 0, installed.stderr
    return str(folder / "site")


@pytest.mark.slow
def test_it_conforms(site):
    result = runner_core("check", *NAMES, PYTHONPATH=site)
    assert result.stdout.splitlines() == [f"{name}: passed" for name in NAMES]


def counters(server, name):
    return samples(server, f"{name}_total")


def samples(server, name):
    """By their labels' values, in the order of the labels' names."""
    found = re.findall(rf"^runner_core_{name}{{(.*)}} (\S+)$", fetch(f"{server.url}/metrics"), re.MULTILINE)
    return {tuple(re.findall('"(.*?)"', labels)): float(value) for labels, value in found}


@pytest.mark.parametrize(
    ("ranks", "backend", "is_4_bit"), [pytest.param(1, "cpu", False, marks=pytest.mark.slow), (2, "numpy", True)]
)
def test_it_serves_with_metrics_and_traces(ranks, backend, is_4_bit, site, tmp_path):
    model = oracle = with_tokenizer(tiny("llama", seed=8))
    if is_4_bit:  # o_proj stays in float32, for the backend's kernel
        model, oracle = grouped_int4(model, skip=("o_proj",))
    prompts = [[*range(10, 27)] * 2, [*range(50, 53)] * 3, [9] * 5]
    (profile := tmp_path / "profile.toml").write_text(
        f'backend = "{backend}"\n{(EXAMPLE / "profile.toml").read_text()}'
    )
    tracing = {"profiler": "torch", "torch_profiler_dir": str(tmp_path), "torch_profiler_use_gzip": False}
    flags = "--profile", profile, "--profiler-config", json.dumps(tracing), "-tp", ranks
    forking = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with Server(
        BIN / "runner-core", "serve", model, *FLAGS, *flags, **ENVIRONMENT, **forking, PYTHONPATH=site
    ) as server:

        def complete(prompts):
            options = {"max_tokens": 24, "temperature": 0, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
            for prompt, choice in zip(prompts, create(model="tiny", prompt=prompts, **options).choices, strict=True):
                expected = logits_of(oracle, prompt + choice.token_ids)[len(prompt) - 1 : -1].argmax(-1)
                assert choice.token_ids == expected.tolist()

        create = server.wait().client.completions.create
        complete(prompts)
        eager = all_stats(server)[0]["eager_steps"]
        fetch(f"{server.url}/start_profile", b"")
        complete(prompts[:1])  # all but two of its tokens are cached
        fetch(f"{server.url}/stop_profile", b"")

        stats = all_stats(server)
        assert [own["eager_steps"] for own in stats] == [eager] * ranks
        for rank, own in enumerate(stats):
            assert set(NAMES) < set(own["plugins"])
            assert (own["backend"], "grouped_int4" in own["plugins"]) == (backend, is_4_bit)
            gauge = samples(server, "plugin_stat")["0", "tokens_read", "metered_gqa", str(rank)]
            assert gauge == own["plugin_stats"]["metered_gqa"]["tokens_read"] > 0
            assert own["drafted"] > 0
            target = "0", "target", str(rank)
            for name in ("graph_replays", "pass_tokens", "padding_tokens"):
                assert counters(server, name)[target] == own[name] > 0
            assert counters(server, "graph_misses")[*target, "prefill"] == eager["prefill"]
            assert counters(server, "drafted_tokens")["0", "0", str(rank)] == own["drafted_by_position"][0]
            assert counters(server, "accepted_tokens")["0", "0", str(rank)] == own["accepted_by_position"][0]
            assert counters(server, "plugin_seconds")["0", "propose", "bigram", str(rank)] > 0
        assert "vllm:num_requests_running" in fetch(f"{server.url}/metrics")
    traces = [json.loads(path.read_text()) for path in tmp_path.glob("*rank*.json")]
    assert len(traces) == ranks
    for trace in traces:
        spans = {event["name"] for event in trace["traceEvents"] if event["ph"] == "X"}
        assert {f"{hook}: {name}" for hook, name in zip(HOOKS, NAMES, strict=True)} <= spans
