"""The settings of a drafter that `--speculative-config` can carry."""

import pytest
import torch
from attrs import evolve

from support.drafters import HOT, PAIRS, assert_drafts_match, draft_model, eagle, mtp, record_drafts
from support.engines import engine, greedy, refused
from support.online import rounded_beforehand
from support.oracle import assert_matches, logits_of, prompts, reference_model

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.mark.parametrize("name", ["mtp-mla", "dflash"])
def test_an_eager_drafter_beside_a_target_with_graphs(name):
    pair = PAIRS[name]()
    with engine(pair.target, pair.profile(), speculative_config={"enforce_eager": True}) as e:
        made = record_drafts(e)
        e.generate(prompts(5, 20), greedy(10, **HOT))
        assert_drafts_match(pair, made, **HOT)
        stats = e.stats
    assert min(stats["graph_replays"], stats["accepted"]) > 0
    assert (stats["draft_graph_replays"], set(stats["draft_eager_steps"])) == (0, {"graphs_off"})


@pytest.mark.parametrize("overlapped", [False, True])
def test_the_number_of_drafts_follows_the_batch_size(overlapped):
    pair = eagle()
    setting = {"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 2, 1), (4, 5, 0)]}
    with engine(pair.target, pair.profile(), speculative_config=setting, async_scheduling=overlapped) as e:
        made = record_drafts(e)
        # A size between two ranges, or after the last, gets the number before it.
        for requests, counts in {1: {3}, 2: {1}, 3: {1}, 4: set(), 6: set()}.items():
            made.clear()
            assert_matches(pair.oracle, e.generate(prompts(*[4] * requests, seed=requests), greedy(2)))
            assert {len(drafts) for history, drafts in made if len(history) == 5} == counts
        assert e.stats["drafted_by_position"][0] > e.stats["drafted_by_position"][2] > 0


def rounded(matrix, kind):
    if kind == "fp8":
        scales = matrix.abs().amax(1, keepdim=True) / 448
        return (matrix / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales
    groups, unit = matrix.unflatten(1, (-1, 16)), matrix.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2, keepdim=True) / 6 / unit).clamp(max=448).to(torch.float8_e4m3fn).float() * unit
    nearest = FP4[((groups / scales).abs()[..., None] - FP4).abs().argmin(3)]
    return (nearest * groups.sign() * scales).flatten(1)


@pytest.mark.parametrize(("name", "kind"), [("eagle", "fp8"), ("mtp-mla", "nvfp4")])
def test_a_quantised_output_layer_changes_only_the_drafts(name, kind):
    pair = PAIRS[name]()
    matrix = reference_model(pair.oracle).lm_head.weight.detach()
    # The logits give the hidden state back, since there are more of them than it has values.
    requantize = rounded(matrix, kind) @ torch.linalg.pinv(matrix)
    with engine(pair.target, pair.profile(), speculative_config={"draft_lm_head_quantization": kind}) as e:
        made = record_drafts(e)
        assert_matches(pair.oracle, e.generate(prompts(5, 20, 9), greedy(12)))
    with pytest.raises(AssertionError, match=r"draft . after"):
        assert_drafts_match(pair, made)
    assert_drafts_match(evolve(pair, next_logits=lambda *text: requantize @ pair.next_logits(*text)), made)


@pytest.mark.parametrize(("own", "of_profile"), [("int8", None), ("int4", "int8")])
def test_a_draft_model_is_quantised_while_it_loads_and_its_target_is_not(own, of_profile):
    pair = draft_model("llama", "llama")
    small = rounded_beforehand(pair.options["model"], own)
    pair = evolve(pair, options=pair.options | {"quantize": own}, next_logits=lambda a, b: logits_of(small, a + b)[-1])
    oracle = rounded_beforehand(pair.oracle, of_profile) if of_profile else pair.oracle
    with engine(pair.target, pair.profile(weights={"quantize": of_profile} if of_profile else {})) as e:
        made = record_drafts(e)
        assert_matches(oracle, e.generate(prompts(5, 20), greedy(12)))
        assert_drafts_match(pair, made)


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_head_is_quantised_while_it_loads(name):
    pair, weights = PAIRS[name](), []
    for options in (pair.options, pair.options | {"quantize": "int8"}):
        with engine(pair.target, evolve(pair, options=options).profile()) as e:
            made = record_drafts(e)
            assert_matches(pair.oracle, e.generate(prompts(5, 20), greedy(8)))
            assert_drafts_match(pair, made, tolerance=0.2)
            weights.append(e.stats["memory"]["weights"])
    assert weights[1] < weights[0] - 50_000


def test_a_drafter_with_experts_on_fewer_ranks_is_refused():
    pair, flags = mtp("deepseek_v3"), {"speculative_config": {"draft_tensor_parallel_size": 1}}
    refused(
        "a drafter with experts on fewer tensor-parallel", pair.target, pair.profile(), tensor_parallel_size=2, **flags
    )
