"""Several ranks fail with a message, and soon. `apart` fails a test that hangs."""

import os
import signal

import pytest
import torch
from vllm import LLM

from support.checkpoints import tiny
from support.engines import arguments_for, greedy
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.quantized import rewritten
from support.ranks import apart, layout, spread


@pytest.mark.parametrize(
    ("family", "sizes", "plugins", "message"),
    [
        ("llama", {"pcp": 2}, [], "--prefill-context-parallel-size is above 1, so .* must hold"),
        ("deepseek_v3", {"tp": 2, "dcp": 2}, [], "--decode-context-parallel-size is above 1, so .* must hold"),
        ("llama", {"pcp": 2}, ["pcp", "dcp"], "'dcp' needs --decode-context-parallel-size above 1"),
        ("llama", {"tp": 3}, None, "attention heads"),
        ("llama", {"pp": 3}, None, "more than the 2 layers"),
        ("deepseek_v3", {"pcp": 3}, None, "3 ranks .* do not divide its moe_intermediate_size of 32"),
        ("qwen3_moe", {"pcp": 7, "ep": True}, None, "7 ranks .* are more than its 6 experts"),
        ("deepseek_v3", {"tp": 2, "dcp": 2, "interleave": 3}, None, "divisible by cp_kv_cache_interleave_size"),
    ],
)
@apart
def test_what_cannot_work_is_refused(family, sizes, plugins, message):
    profile = {} if plugins is None else {"strategies": {"context_parallel": plugins}}
    with pytest.raises(Exception, match=message), spread(tiny(family), profile, sizes):
        pass


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("eager", "strategies.graph_update is 'host_params' on rank 0 and not set on rank 1"),
        ("absent", "on rank 1, .*absent"),
    ],
)
@apart
def test_profiles_that_differ_between_ranks(second, message):
    profiles = ["host-params", second]
    os.register_at_fork(before=lambda: os.environ.update(RUNNER_PROFILE=profiles.pop(0) if profiles else "default"))
    arguments = arguments_for(tiny("llama"), **layout(tp=2))
    with pytest.raises(RuntimeError, match=message):
        LLM(**{**arguments, "additional_config": {}})


@pytest.mark.parametrize("sizes", [{"tp": 2}, slow({"pp": 2}), slow({"dp": 2, "ep": True})], ids=str)
@apart
def test_a_rank_that_dies_ends_the_engine(sizes):
    def die_in_the_fifth_pass(worker):
        if worker.rank + worker.selection.ranks.data.rank == 1:
            path, passes = worker.runner.target, iter(range(4))
            run = path._pass
            path._pass = lambda *a: run(*a) if next(passes, None) is not None else os.kill(os.getpid(), signal.SIGKILL)

    with spread(tiny("deepseek_v3"), None, sizes) as e:
        e.on_ranks(die_in_the_fifth_pass)
        with pytest.raises(Exception, match=r"(?i)worker failed|cancelled|executor failed|EngineCore encountered"):
            e.generate(prompts(5), greedy(50))


@pytest.mark.parametrize("sizes", [slow({"tp": 2}), {"pp": 2}], ids=str)
@apart
def test_a_requests_fault_and_a_refused_call_leave_the_ranks_in_step(sizes):
    model = rewritten(tiny("llama"), lambda tensors: tensors["model.embed_tokens.weight"][1].fill_(torch.inf))
    impossible = greedy(allowed_token_ids=[9], logit_bias={9: -torch.inf})
    with spread(model, None, sizes) as e:
        with pytest.raises(Exception, match="does not support LoRA"):
            e.on_ranks("pin_lora", 1)
        broken, forbidden, plain = e.generate([[5, 1], *prompts(5, 9)], [greedy(), impossible, greedy()])
    assert "logits hold NaN" in broken.outputs[0].stop_reason
    assert "forbid every token" in forbidden.outputs[0].stop_reason
    assert_matches(tiny("llama"), [plain])


@pytest.mark.slow
@apart
def test_each_replica_refuses_a_call():
    with spread(tiny("deepseek_v3"), None, {"dp": 2, "ep": True}) as e:
        assert e.on_ranks(lambda worker: worker.rank == worker.parallel_config.world_size - 1) == [True, True]
        with pytest.raises(Exception, match="does not support LoRA"):
            e.on_ranks("pin_lora", 1)


@apart
def test_an_error_on_a_rank_that_does_not_answer_ends_the_engine():
    profile = {"strategies": {"classify": ["fails_on_rank_1", "decode"]}}
    with spread(tiny("llama"), profile, {"tp": 2}) as e, pytest.raises(RuntimeError):
        e.generate(prompts(5))


@pytest.mark.slow
@apart
def test_a_rank_that_stops_answering_ends_the_engine_at_the_timeout():
    with spread(tiny("llama"), None, {"tp": 2}, distributed_timeout_seconds=10) as e:
        os.kill(stopped := e.on_ranks(lambda _: os.getpid())[1], signal.SIGSTOP)
        with pytest.raises(RuntimeError, match="Timed out"):
            e.generate(prompts(5))
        os.kill(stopped, signal.SIGKILL)
