"""What each rank holds and does, and the faults that other runners shipped with several ranks."""

import os

import pytest
from vllm import envs
from vllm.config import KVTransferConfig

from runner_core.bridge.ranks import machine
from runner_core.proxy.local import OVER_LOOPBACK, free_ports
from support.checkpoints import tiny
from support.drafters import assert_drafts_match, mtp, record_drafts, recorded_drafts, served
from support.engines import greedy
from support.marks import slow
from support.oracle import assert_matches, logits_of, prompts
from support.ranks import apart, spread
from support.transfers import connector, decode_profile


def _entries_written(worker):
    return int(worker._access.pages[0][1:].isfinite().all(-1).sum())


@pytest.mark.parametrize(("interleave", "held"), [slow(1, [21, 20]), (16, [25, 16])])
@apart
def test_a_dcp_rank_stores_only_its_share(interleave, held):
    with spread(tiny("deepseek_v3"), None, {"tp": 2, "dcp": 2, "interleave": interleave}) as e:
        e.generate(prompts(41), greedy(1))
        assert e.on_ranks(_entries_written) == held


def _note_passes(worker):
    worker.runner.passes = []
    worker.get_model().register_forward_pre_hook(lambda _, inputs: worker.runner.passes.append(len(inputs[0])))


@pytest.mark.slow
@apart
def test_replicas_agree_on_tokens_after_the_pcp_split():
    with spread(tiny("deepseek_v3"), None, {"dp": 2, "pcp": 2, "ep": True}) as e:
        e.on_ranks(_note_passes)
        assert_matches(tiny("deepseek_v3"), e.generate(prompts(44), greedy(1)))
        assert e.on_ranks(lambda worker: worker.runner.passes) == [[22]] * 4
        shares = [own["plugin_stats"]["pcp"] for own in e.on_ranks("runner_stats")]
        assert shares == [{"tokens": 22, "attention_pairs": 495}] * 2 + [{"tokens": 0, "attention_pairs": 0}] * 2


def _learn(worker, answers):
    worker.selection.proposer.answers = answers


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        slow("deepseek_v32", {"tp": 2, "dcp": 2, "interleave": 4}),
        ("llama", {"pcp": 2, "dcp": 2}),
        slow("llama", {"pp": 2}),
    ],
    ids=str,
)
@apart
def test_drafts_accepted_and_rejected_across_shards(family, sizes):
    """Five drafts for eight requests fill both budgets."""
    profile = {"strategies": {"proposer": "scripted"}, "plugins": {"scripted": {"tokens": 5, "adaptive": False}}}
    inputs = prompts(1, 2, 3, 4, 5, 6, 14, 17)
    with spread(tiny(family), profile, sizes, max_num_batched_tokens=48, enable_prefix_caching=False) as e:
        e.on_ranks(
            _learn, [prompt + tokens for prompt, tokens in zip(inputs, e.tokens(inputs, greedy(24)), strict=True)]
        )
        e.poison()
        assert_matches(tiny(family), e.generate(inputs, greedy(24)))
        stats = e.on_ranks("runner_stats")[-1]
    assert stats["accepted_by_position"][0] > stats["accepted_by_position"][3] > 0
    assert set(stats["eager_steps"]) == {"prefill"}


@pytest.mark.parametrize("adaptive", [slow(False), True])
@apart
def test_an_idle_replica_joins_one_that_drafts_near_the_length_limit(adaptive):
    pair = mtp("deepseek_v3")
    with spread(pair.target, pair.profile(adaptive=adaptive), {"dp": 2, "ep": True}, max_model_len=64) as e:
        outputs = e.generate(prompts(58), greedy(20), replicas=[0])
        idle = e.on_ranks("runner_stats")[1]
        outputs += e.generate(prompts(5), greedy(20), replicas=[1])
        outputs += e.generate(prompts(9, 61, 7, 8), greedy(20), replicas=[0, 1, 0, 0])
        unseeded = e.tokens(prompts(6) * 2, greedy(temperature=2.0))
    assert_matches(pair.oracle, outputs)
    assert len(outputs[0].outputs[0].token_ids) == 6
    assert idle["steps"] == 0
    assert min(idle["graph_replays"], idle["draft_graph_replays"]) > 0
    assert unseeded[0] != unseeded[1]


def _shared_expert_outputs(worker):
    layers = worker.get_model().model.layers[1], worker._models.draft.module.model.layers["2"].mtp_block
    return [layer.mlp.experts.shared.gate_up_proj.quant_method.linear.operand.outputs for layer in layers]


@pytest.mark.parametrize(("placement", "outputs"), [("data_parallel", 64), slow("tensor_parallel", 32)])
@apart
def test_shared_experts_can_stay_whole_in_target_and_mtp(placement, outputs):
    pair = mtp("deepseek_v3")
    with spread(pair.target, pair.profile(experts={"shared": placement}), {"tp": 2, "ep": True}) as e:
        assert e.on_ranks(_shared_expert_outputs) == [[outputs] * 2] * 2
        assert_matches(pair.oracle, e.generate(prompts(1, 30)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full_decode_only", "none"])
@apart
def test_tensor_ranks_can_split_a_single_token(mode):
    model, profile = tiny("deepseek_v3"), {"experts": {"shared": "data_parallel"}, "graph": {"mode": mode}}
    with spread(model, profile, {"tp": 2, "ep": True}) as e:
        assert_matches(model, e.generate(prompts(1)))
        assert (e.stats["graph_replays"] > 0) == (mode != "none")


@pytest.mark.parametrize("sizes", [{"tp": 2}, slow({"dp": 2})], ids=str)
@apart
def test_ranks_divide_the_cores(sizes):
    del os.environ["OMP_NUM_THREADS"]
    machine.available_cpu_count = machine.psutil.cpu_count = lambda **_: 6
    with spread(tiny("llama"), None, sizes) as e:
        threads = e.on_ranks(lambda worker: worker.selection.backend.library.threads)
        totals = e.on_ranks(lambda worker: worker.selection.backend.memory().total)
    assert threads == [3, 3]
    assert sum(totals) <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@pytest.mark.parametrize(
    ("name", "sizes"),
    [slow("mtp-sfa", {"pcp": 2, "dcp": 2}), ("eagle", {"pcp": 2}), slow("deepseek_v3", {"dp": 2, "ep": True})],
    ids=str,
)
@apart
def test_prefill_and_decode_in_separate_engines(name, sizes, tmp_path):
    (pair, profile), inputs = served(name), prompts(33, 49)
    with spread(pair.target, profile, sizes, kv_transfer_config=connector(tmp_path, "kv_producer")) as e:
        for prompt in inputs:
            e.generate([prompt], greedy(1))
    with spread(
        pair.target, decode_profile(profile), sizes, kv_transfer_config=connector(tmp_path, "kv_consumer")
    ) as e:
        outputs = e.generate(inputs)
        assert e.stats["eager_steps"] == {}
    assert_matches(pair.oracle, outputs)
    assert [output.num_cached_tokens for output in outputs] == [32, 48]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("mtp-mla", {"pcp": 2}, {}),
        ("mtp-mla", {"pcp": 2, "dcp": 2}, {"tp": 2, "dcp": 2}),
        ("mtp-3-layers", {"pcp": 2}, {}),
        ("dflash", {"tp": 2}, {}),
    ],
    ids=str,
)
@apart
def test_nixl_between_different_layouts(name, prefill, decode):
    def engine(role, profile, sizes):
        envs.disable_envs_cache()
        os.environ.update(OVER_LOOPBACK, VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_ports(1)[0]))
        transfer = KVTransferConfig(kv_connector="NixlConnector", kv_role=role, kv_buffer_device="cpu")
        return spread(pair.target, profile, sizes, kv_transfer_config=transfer)

    (pair, profile), inputs = served(name), prompts(70)
    # With three prediction layers, vLLM keeps the prompt's last two tokens from the prefill side, whose drafter then
    # caches guesses for them. If the first of them is the one that it samples, the first layer's cache is still right.
    if is_cut := name == "mtp-3-layers":
        inputs[0][68] = int(logits_of(pair.oracle, inputs[0][:68])[-1].argmax())
    with engine("kv_producer", profile, prefill) as first, engine("kv_consumer", decode_profile(profile), decode) as e:
        [sent] = first.generate(inputs, greedy(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}}))
        record_drafts(e)
        outputs = e.generate(inputs, greedy(extra_args={"kv_transfer_params": sent.kv_transfer_params}))
        assert_matches(pair.oracle, outputs)
        assert_drafts_match(pair, [(text, drafts[: 1 if is_cut else None]) for text, drafts in recorded_drafts(e)])
        steps = e.stats["eager_steps"], e.stats["plugin_stats"]["pd_recompute"]["recomputed"]
    assert steps == (({"prefill": 1}, 0) if is_cut else ({}, 1))
