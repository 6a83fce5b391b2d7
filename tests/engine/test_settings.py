"""Each of vLLM's settings and worker methods is honoured, refused or warned of."""

from dataclasses import fields
from operator import attrgetter

import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.config import CompilationConfig, CUDAGraphMode, KVTransferConfig, SpeculativeConfig
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker as GpuWorker
from vllm.v1.worker.worker_base import WorkerBase

from runner_core import Worker, engine_args
from runner_core.bridge.class_paths import CORRECTED
from runner_core.bridge.commands.engine import _arguments
from runner_core.bridge.compat import IS_0_35
from runner_core.bridge.config import settings
from runner_core.bridge.config.given_flags import GRAPHS, graph_flags_among
from runner_core.bridge.config.speculation import PLUGIN_FIELDS
from runner_core.bridge.config.traits import select
from runner_core.bridge.refused_calls import REFUSED_CALLS
from runner_core.bridge.scheduler.choice import has_our_scheduler, settle_scheduler_from_worker
from support import classified
from support.checkpoints import tiny
from support.drafters import assert_drafts_match, record_drafts, served
from support.engines import arguments_for, engine, greedy
from support.oracle import assert_matches, prompts

TABLES = *settings.REFUSED, *settings.WITHOUT_EFFECT
NGRAM = {"method": "ngram", "num_speculative_tokens": 1}


def config_with(profile=None, **flags):
    arguments = arguments_for(tiny("llama"), **flags)
    if profile is not None:  # without the tests' own graph sizes
        arguments["additional_config"] = {"runner_profile": profile}
    return EngineArgs(**arguments).create_engine_config()


def assert_covers(classes, names):
    assert sum(map(len, classes)) == len(known := set().union(*classes)), "a name is in two classes"
    assert names - known == set()
    assert IS_0_35 or known - names == set()


def test_every_engine_argument_is_classified():
    in_tables = {setting.flag[2:].replace("-", "_") for setting in TABLES if "." not in setting.flag}
    classes = [classified.DONE_BY_VLLM, classified.HONOURED, classified.LIMITED, classified.TUNING]
    assert_covers([*classes, classified.OF_REFUSED_FEATURES, in_tables], {f.name for f in fields(AsyncEngineArgs)})


def test_every_speculative_setting_is_classified():
    in_tables = {setting.path.split(".")[1] for setting in TABLES if setting.path.startswith("speculative_config.")}
    classes = [classified.SPECULATIVE, classified.OF_REFUSED_SPECULATION, set(PLUGIN_FIELDS), in_tables]
    assert_covers(classes, {field.name for field in fields(SpeculativeConfig)})


def test_every_worker_method_is_classified():
    theirs = {name for name in dir(GpuWorker) if not name.startswith("_")}
    assert_covers([theirs & set(vars(Worker)), classified.INHERITED, classified.NEVER_CALLED], theirs)
    assert {name for names in REFUSED_CALLS.values() for name in names} <= theirs
    assert IS_0_35 or set(vars(WorkerBase)) >= classified.INHERITED


@pytest.mark.skipif(IS_0_35, reason="some are newer")
def test_the_tables_name_real_fields():
    config = config_with(speculative_config=NGRAM, enable_lora=True)
    for path in (setting.path for setting in TABLES):
        if not path.startswith(("kv_transfer_config", "additional_config")):  # these are unset by default
            attrgetter(path)(config)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel"),
        ({"moe_backend": "triton"}, "--moe-backend"),
        ({"linear_backend": "cutlass"}, "--linear-backend"),
        ({"attention_config": {"use_non_causal": True}}, "--attention-config.use_non_causal"),
        ({"speculative_config": {**NGRAM, "moe_backend": "triton"}}, "--speculative-config.moe_backend"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(flags, name):
    with pytest.raises(ValueError, match=f"runner-core does not support {name}"):
        config_with(**flags)


@pytest.mark.skipif(IS_0_35, reason="new in 0.36")
def test_kv_checksums_are_refused():
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "enable_kv_checksum": True}
    with pytest.raises(ValueError, match=r"does not support --kv-transfer-config\.enable_kv_checksum"):
        config_with(kv_transfer_config=KVTransferConfig(**transfer))


def test_what_only_tunes_vllms_runner_is_named_and_nothing_else(caplog):
    with engine(tiny("llama")):
        assert "no effect" not in caplog.text
    flags = {"cudagraph_metrics": True, "attention_config": {"flash_attn_version": 2}, "optimization_level": 1}
    flags |= {"gdn_prefill_backend": "triton"}
    with engine(tiny("llama"), enable_flashinfer_autotune=False, **flags):
        [message] = [record.getMessage() for record in caplog.records if record.name == "runner_core"]
    assert set(message.split("on ours: ")[1].split(", ")) == {
        *("--optimization-level", "--cudagraph-metrics", "--gdn-prefill-backend"),
        *("--attention-config.flash_attn_version", "--kernel-config.enable_flashinfer_autotune"),
    }


def graphs_with(profile=None, **flags):
    """The mode, the decode graphs' numbers of requests, and the other graphs' tokens."""
    plan = select(config_with(profile or {}, **flags)).graph_plan([1], 1)
    decoding = [shape.requests for shape in plan.shapes if not shape.mixed]
    return plan.mode, decoding, [shape.tokens for shape in plan.shapes if shape.mixed]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("full", [1, 2, 3, 4, 5, 6, 7, 8], [16, 32, 64])),
        ({"cudagraph_capture_sizes": [3, 6, 40]}, ("full", [3, 6, 8], [3, 6, 40])),
        ({"cudagraph_capture_sizes": [4, 12], "speculative_config": NGRAM}, ("full", [2, 6], [4, 12])),
        ({"max_cudagraph_capture_size": 3}, ("full", [1, 2, 3], [3])),
        ({"cudagraph_capture_sizes": [3], "enforce_eager": True}, ("none", [], [])),
        ({"compilation_config": {"cudagraph_mode": "NONE"}}, ("none", [], [])),
        (
            {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "max_decode_cudagraph_capture_requests": 2}},
            ("full_decode_only", [1, 2], []),
        ),
        (
            {
                "compilation_config": {
                    "decode_cudagraph_capture_request_sizes": [5],
                    "prefill_cudagraph_capture_token_sizes": [],
                }
            },
            ("full_decode_only", [5], []),
        ),
    ],
)
def test_graph_flags(flags, expected):
    assert graphs_with(**flags) == expected


def test_vllms_full_and_piecewise_is_ours_and_agrees_with_full():
    flags = {"compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}}
    assert graphs_with(**flags)[0] == "full_and_piecewise"
    assert graphs_with({"graph": {"mode": "full"}}, **flags)[0] == "full"


def test_graph_flags_that_cannot_be_followed():
    with pytest.raises(ValueError, match=r"cudagraph_capture_sizes=\[3\] and graph.sizes in the profile disagree"):
        graphs_with({"graph": {"sizes": [4]}}, cudagraph_capture_sizes=[3])
    with pytest.raises(ValueError, match="cannot be followed: 'sizes' must hold"):
        graphs_with(cudagraph_capture_sizes=[1 << 30])


def test_graph_flags_are_found_among_an_engines_arguments():
    expected = {"cudagraph_capture_sizes": [2], "cudagraph_mode": "PIECEWISE"}
    for nested in ({"cudagraph_mode": "piecewise"}, CompilationConfig(cudagraph_mode=CUDAGraphMode.PIECEWISE)):
        assert graph_flags_among({"compilation_config": nested, "cudagraph_capture_sizes": [2]}) == expected


def test_on_vllms_cuda_platform_the_scheduler_is_chosen_where_we_can(monkeypatch):
    alone, several = (config_with(tensor_parallel_size=ranks) for ranks in (1, 2))
    for config in (alone, several):
        config.scheduler_config.scheduler_cls = None  # as that platform leaves it
        settle_scheduler_from_worker(config)
    assert (has_our_scheduler(alone), has_our_scheduler(several)) == (True, False)

    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    arguments = engine_args(cudagraph_capture_sizes=[2])
    assert "scheduler_cls" not in arguments  # so that a caller can still pass its own beside them
    assert arguments["additional_config"][GRAPHS] == {"cudagraph_capture_sizes": [2]}
    assert _arguments(None)["scheduler_cls"] == CORRECTED  # our commands
    assert _arguments(None, scheduler_cls="theirs")["scheduler_cls"] == "theirs"


def test_greedy_drafts_for_a_request_that_samples():
    pair, profile = served("eagle")
    with engine(pair.target, profile, speculative_config={"draft_sample_method": "greedy"}) as e:
        made = record_drafts(e)
        e.generate(prompts(9), greedy(6, temperature=1.5, seed=3))
    assert_drafts_match(pair, made)


def test_a_refused_call_leaves_the_engine_and_its_requests_running():
    with engine(tiny("llama")) as e:
        e.add("running", prompts(9)[0])
        e.step(2)
        for level in (1, 2):
            with pytest.raises(ValueError, match="does not support sleep mode"):
                e.llm.sleep(level)
        with pytest.raises(ValueError, match=r"LoRA without --enable-lora \(pin_lora\)"):
            e.on_ranks("pin_lora", 1)
        assert not e.llm.llm_engine.is_sleeping()
        assert_matches(tiny("llama"), e.drain())
        e.llm.sleep(0)  # only pauses
        e.llm.wake_up(["scheduling"])
        assert_matches(tiny("llama"), e.generate(prompts(5, 7)))
