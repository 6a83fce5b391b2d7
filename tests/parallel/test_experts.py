"""Dispatch and load balancing for experts on several ranks. transformers is the oracle."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from runner_plugins.layers.experts.vllm_adapter import BackendExperts
from support.checkpoints import tiny
from support.compressed import compressed
from support.drafters import assert_drafts_match, record_drafts, recorded_drafts, served
from support.engines import greedy
from support.marks import slow
from support.oracle import assert_matches, prompts, reference_model
from support.quantized import WHOLE_GROUPS, gpt_oss_mxfp4, quantized, rewritten
from support.ranks import apart, require_only_loopback, spread

LENGTHS = 1, 3, 17, 45, 100
ALL_TO_ALL = {"all2all_backend": "alltoall_batched"}
GLOO, REFERENCE = {"plugins": {"cpu": {"shared_memory": False}}}, {"backend": "reference"}
DP, PCP, TP = ({axis: 2, "ep": True} for axis in ("dp", "pcp", "tp"))


def balancing(redundant=2, **settings):
    return {"enable_eplb": True, "eplb_config": {"step_interval": 5, "num_redundant_experts": redundant, **settings}}


def expert_layers(worker):
    return [layer for layer in worker.get_model().modules() if isinstance(layer, BackendExperts)]


@pytest.mark.parametrize(
    ("name", "sizes", "extra", "flags"),
    [
        ("mtp-mla", DP, {}, ALL_TO_ALL | balancing()),
        ("qwen3_moe", TP, {"graph": {"mode": "full", "token_sizes": [16, 64]}}, balancing(use_async=False)),
        slow("deepseek_v3", PCP, GLOO, ALL_TO_ALL),
        slow("deepseek_v3", PCP, REFERENCE, ALL_TO_ALL | balancing()),
        slow("deepseek_v3", PCP, {"graph": {"mode": "piecewise", "token_sizes": [16, 64]}}, balancing()),
        slow("mtp-mla", DP | TP, {}, ALL_TO_ALL | balancing(4)),
        slow("mtp-mla", DP | TP, {"experts": {"shared": "tensor_parallel"}}, ALL_TO_ALL | balancing(4)),
        slow("qwen3_moe", DP | PCP, {}, ALL_TO_ALL),  # 6 experts on 4 ranks
        slow("qwen3_moe", DP | PCP, {}, ALL_TO_ALL | balancing()),
        slow("mtp-mla", DP | {"pp": 2}, {}, ALL_TO_ALL | balancing()),
        slow("gpt_oss", PCP, {}, ALL_TO_ALL | balancing()),
        slow("deepseek_v3", TP, {}, {"expert_placement_strategy": "round_robin", **balancing()}),
    ],
)
@apart
def test_dispatch_and_moves_change_nothing(name, sizes, extra, flags):
    pair, profile = served(name)
    with spread(pair.target, profile | extra, sizes, **flags) as e:
        record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(*LENGTHS), [greedy(count) for count in (20, 16, 3, 6, 8)]))
        if pair.proposer:
            assert_drafts_match(pair, recorded_drafts(e), every=4)
        stats = e.on_ranks("runner_stats")
    assert all(("all_to_all" in own["plugins"]) == ("all2all_backend" in flags) for own in stats)
    assert all(own["graph_replays"] > 0 for own in stats)
    assert any(own["plugin_stats"].get("eplb", {}).get("moved_experts") for own in stats) == ("enable_eplb" in flags)


FORMATS = {
    "w4a16_zero_points": lambda model: compressed(model, "w4a16_zero_points"),
    "nvfp4": lambda model: compressed(model, "nvfp4"),
    "w8a8_static": lambda model: compressed(model, "w8a8_static"),
    "block_fp8": lambda model: quantized(model, "block_fp8"),
    "mxfp4": lambda _: gpt_oss_mxfp4(),
}


@pytest.mark.parametrize("name", [name if name == "nvfp4" else slow(name) for name in FORMATS])
@apart
def test_quantised_experts_move_with_their_scales(name):
    """Inputs are rounded as the checkpoint says, so the oracle is an engine with static placement."""
    model, found = FORMATS[name](tiny("deepseek_v3", **WHOLE_GROUPS))[0], []
    for flags in ({}, balancing()):
        with spread(model, {"weights": {"activations": "checkpoint"}}, TP, enable_prefix_caching=False, **flags) as e:
            e.generate(prompts(30, 9), greedy(12))
            outputs = e.generate(prompts(*[4] * 8), greedy(1))
            found.append(torch.tensor([output.outputs[0].cumulative_logprob for output in outputs]))
            stats = e.stats
    assert stats["plugin_stats"]["eplb"]["moved_experts"] > 0
    assert (found[0] - found[1]).abs().median() < 1e-4


@apart
def test_a_skewed_load_is_evened_out_and_padding_is_not_counted():
    """The router's bias sends every token to the first rank's experts. The second replica only ever idles."""

    def skew(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][:6] += 10

    model, interval = rewritten(tiny("deepseek_v3"), skew), 12
    with spread(model, {"graph": {"sizes": [4]}}, DP, async_scheduling=False, **balancing(step_interval=interval)) as e:
        assert_matches(model, e.generate(prompts(20), greedy(interval + 1), replicas=[0]))
        before = e.stats["plugin_stats"]["eplb"]
        assert_matches(model, e.generate(prompts(20), greedy(2 * interval), replicas=[0]))
        after, idle = (own["plugin_stats"]["eplb"] for own in e.on_ranks("runner_stats"))
        assert e.on_ranks("runner_stats")[1]["steps"] == 0
    assert before["load"] == before["busiest_rank_load"] == 3 * (20 + interval - 1)
    assert after["busiest_rank_load"] < 0.75 * after["load"]
    assert after == idle


def loopback_bytes():
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:")]
    return int(line.split()[1])


def remote_ranks_by_token(model, prompt, owners, ranks):
    """By transformers' own router: how many other ranks hold one of each token's experts."""
    oracle, chosen = reference_model(model), []
    with (
        torch.no_grad(),
        oracle.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, a: chosen.append(a[1])),
    ):
        oracle(torch.tensor([prompt]))
    holders = chosen[0] // (oracle.config.n_routed_experts // ranks)
    return [len(set(row) - {owner}) for row, owner in zip(holders.tolist(), owners, strict=True)]


@pytest.mark.parametrize("dispatch", ["all_to_all", slow("all_gather")])
@apart
def test_the_bytes_on_four_ranks_follow_the_formula(dispatch):
    """docs/parallelism.md has it. A token goes out with its choices, and comes back alone."""
    model, [prompt], row = tiny("deepseek_v3"), prompts(48), 2 * 4 * 64 + 12 * 3
    with spread(model, {"strategies": {"dispatch": dispatch}}, {"dp": 4, "ep": True}, async_scheduling=False) as e:
        e.on_ranks(_count_bytes_of_first_pass)
        e.generate([prompt], greedy(1), replicas=[0])
        sent = sum(e.on_ranks(lambda worker: worker.runner.sent[0]))
    if dispatch == "all_gather":  # the idle replicas' padding travels too
        assert sent == 4 * 48 * 3 * row
    else:
        assert sent == sum(remote_ranks_by_token(model, prompt, [0] * 48, 4)) * row + 4 * 3 * 8


def _count_bytes_of_first_pass(worker):
    path, transport, worker.runner.sent = worker.runner.target, worker.selection.ranks.data.transport, []
    run = path._pass

    def counted(*arguments):
        before, output = transport.bytes_sent, run(*arguments)
        worker.runner.sent.append(transport.bytes_sent - before)
        return output

    path._pass = counted


@pytest.mark.slow
@apart
def test_over_gloo_too_only_chosen_tokens_travel():
    """The system counts the bytes. Each token chooses one expert, so a quarter of what all-gather sends must go."""
    require_only_loopback()
    model, sent = tiny("deepseek_v3", hidden_size=1024, num_experts_per_tok=1), {}
    for dispatch in ("all_gather", "all_to_all"):
        profile = GLOO | {"strategies": {"dispatch": dispatch}}
        with spread(model, profile, {"dp": 4, "ep": True}, max_num_batched_tokens=256) as e:
            before = loopback_bytes()
            e.generate(prompts(200, 200, 200, 200), greedy(1), replicas=range(4))
            sent[dispatch] = loopback_bytes() - before
    needed = 800 * 0.75 * 2 * 4 * 1024
    assert 0.8 * needed < sent["all_to_all"] < 1.3 * needed
    assert sent["all_gather"] > 3.9 * needed


@apart
def test_shared_experts_run_between_start_and_wait():
    def order_of_a_pass(worker):
        library, [layer], events = worker.selection.backend.library, expert_layers(worker), []
        launch = library.launch
        library.launch = lambda name, *arguments: events.append(name) or launch(name, *arguments)
        layer.register_forward_pre_hook(lambda *_: events.clear())
        layer.shared.register_forward_hook(lambda *_: events.append("shared"))
        worker.probe_forward()
        return Counter(events[: events.index("shared")])

    for flags in ({}, ALL_TO_ALL):
        with spread(tiny("deepseek_v3"), None, PCP, enforce_eager=True, **flags) as e:
            for before in e.on_ranks(order_of_a_pass):
                assert (before["post_message"] >= 3, before["collect_message"]) == (True, 0)


@pytest.mark.parametrize(
    ("profile", "sizes", "flags", "message"),
    [
        ({}, {"pcp": 2}, ALL_TO_ALL, "all-to-all needs --enable-expert-parallel"),
        ({"strategies": {"dispatch": "all_gather"}}, PCP, ALL_TO_ALL, "does not support --all2all-backend alltoall"),
        ({}, PCP, {"all2all_backend": "deepep_low_latency"}, "does not support --all2all-backend deepep_low_latency"),
        ({"strategies": {"dispatch": "gqa"}}, PCP, {}, "cannot serve as dispatch"),
    ],
)
@apart
def test_what_cannot_work_is_refused(profile, sizes, flags, message):
    with pytest.raises(Exception, match=message), spread(tiny("deepseek_v3"), profile, sizes, **flags):
        pass
