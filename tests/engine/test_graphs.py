"""Graphs through the engine: padding, updates, and the reasons for eager steps."""

import pytest
import torch

from runner_backends.cpu.library import Library
from runner_graph import Shape, call_on_host
from support.checkpoints import tiny
from support.engines import DECODE_ONLY, engine, greedy
from support.oracle import assert_matches, prompts


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("update", ["no_update", "no_tasks"])
def test_an_omitted_update_gives_wrong_numbers(update, backend):
    with engine(tiny("llama"), {"backend": backend, "graph": DECODE_ONLY, "strategies": {"graph_update": update}}) as e:
        outputs = e.generate(prompts(9))
        assert_matches(tiny("llama"), e.generate(prompts(9), greedy(1)))
    with pytest.raises(AssertionError):
        assert_matches(tiny("llama"), outputs)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_host_params_has_a_task_for_each_length_list_of_each_layer(backend):
    with engine(tiny("gemma2"), {"backend": backend, "strategies": {"graph_update": "host_params"}}) as e:
        assert_matches(tiny("gemma2"), e.generate(prompts(9, 30, 2), greedy(30)))
        assert {len(graph.tasks) for graph in e.runner.target.graphs.values()} == {4}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_padding_writes_to_no_slot(backend):
    with engine(tiny("llama"), {"backend": backend}, async_scheduling=False, poison=False) as e:
        for index, prompt in enumerate(prompts(5, 6, 7)):  # three requests, in the graph for four
            e.add(str(index), prompt)
        e.step()
        storage = torch.empty(0).set_(e.worker._access.pages[0].untyped_storage())  # all layers and all slots
        before = storage.clone()
        replays = e.stats["graph_replays"]
        e.step()
        assert e.stats["graph_replays"] == replays + 1
        assert (before != storage).sum() == 3 * 2 * (2 * 2 * 16)  # tokens, layers, keys and values of two heads
        assert_matches(tiny("llama"), e.drain())


def test_a_dense_model_replays_without_python_and_gates_in_its_products(monkeypatch):
    launched, launch = set(), Library.launch
    monkeypatch.setattr(Library, "launch", lambda self, name, *rest: launched.add(name) or launch(self, name, *rest))
    with engine(model := tiny("llama", intermediate_size=96)) as e:  # whole panels, for any instruction set
        assert_matches(model, e.generate(prompts(9, 30)))
        assert e.stats["graph_callbacks"] == 0
    assert "packed_linear" in launched
    assert "activate" not in launched


@pytest.mark.parametrize(("logprobs", "outside"), [(3, {"find_peaks", "pick_tokens", "score_logits"}), (None, set())])
def test_decode_graphs_compute_their_logits_and_draw_where_they_can(logprobs, outside, monkeypatch):
    with engine(tiny("llama"), async_scheduling=False) as e:
        launched, launch = [], Library.launch
        for index, prompt in enumerate(prompts(5, 6, 7)):  # three requests, in the graph for four
            e.add(str(index), prompt, greedy(logprobs=logprobs))
        e.step()
        monkeypatch.setattr(Library, "launch", lambda *call: launched.append(call[1]) or launch(*call))
        assert len(e.drain()) == 3
    assert set(launched) == outside


def test_a_pass_over_poisoned_padding_spreads_no_nan():
    with engine(tiny("llama")) as e:
        assert e.llm.collective_rpc("probe_forward") == [None]
        assert all(pages.isnan().all() for pages in e.worker._access.pages)
        assert_matches(tiny("llama"), e.generate(prompts(5)))


def test_each_eager_step_has_a_reason():
    with engine(tiny("llama"), {"graph": {**DECODE_ONLY, "sizes": [2]}}, async_scheduling=False) as e:
        e.generate(prompts(4, 5, 6), [greedy(3), greedy(6), greedy(8)])
        assert (e.stats["eager_steps"], e.stats["graph_replays"]) == ({"prefill": 1, "too_large": 2}, 5)


@pytest.mark.parametrize(
    ("family", "profile", "eager"),
    [
        ("llama", {}, set()),
        ("qwen3_moe", {}, set()),
        ("deepseek_v3", {}, {"prefill"}),
        ("llama", {"backend": "reference"}, {"prefill"}),
        ("llama", {"weights": {"packing": "never"}}, {"prefill"}),
    ],
)
def test_prefill_is_replayed_by_default_only_where_that_is_cheap(family, profile, eager):
    with engine(tiny(family), profile) as e:
        assert_matches(tiny(family), e.generate(prompts(1, 17, 90)))
        assert set(e.stats["eager_steps"]) == eager


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_full_and_piecewise_decodes_in_whole_graphs_and_prefills_in_pieces(family):
    graph = {"mode": "full_and_piecewise", "sizes": [4], "token_sizes": [2, 24, 64], "verify": 1}
    with engine(tiny(family), {"graph": graph}) as e:
        assert_matches(tiny(family), e.generate(prompts(1, 17, 90)))
        path = e.runner.target
        assert e.stats["eager_steps"] == {}
        assert {(shape.mixed, graph.piecewise) for shape, graph in path.graphs.items()} == {
            (False, False),
            (True, True),
        }
        assert path.plan.choose(Shape(1, 1)) == Shape(4, 4)  # although a piecewise graph is smaller


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_moe"])
def test_padding_reaches_every_product_as_one_repeated_row(family, monkeypatch):
    """That is what lets the kernel skip it."""
    padding, launch = [], Library.launch

    def watched(self, name, *arguments):
        if name == "packed_linear" and len(arguments[1]) == 16:
            call_on_host(lambda x: padding.append(x[5:].clone()), arguments[1])
        launch(self, name, *arguments)

    monkeypatch.setattr(Library, "launch", watched)
    with engine(tiny(family)) as e:
        e.generate(prompts(5), greedy(1))
    assert len(padding) >= 8
    assert all((rows == rows[0]).all() for rows in padding)


def test_graph_sizes_share_their_memory():
    with engine(tiny("llama"), {"graph": {"sizes": list(range(1, 9))}}) as e:
        assert e.runner.target.pool.size == e.stats["memory"]["graphs"] > 0  # which is the largest alone


def test_the_first_classifier_in_the_profile_wins():
    for order, replayed in (["all_prefill", "decode"], False), (["decode", "all_prefill"], True):
        with engine(tiny("llama"), {"graph": DECODE_ONLY, "strategies": {"classify": order}}) as e:
            assert_matches(tiny("llama"), e.generate(prompts(6)))
            assert bool(e.stats["graph_replays"]) == replayed


def test_a_split_batch_is_restored():
    with engine(tiny("llama"), {"graph": DECODE_ONLY, "strategies": {"context_parallel": ["reversed_rows"]}}) as e:
        assert_matches(tiny("llama"), e.generate(prompts(6, 30, 11)))
        assert e.stats["graph_replays"] == 0  # the share that it returns is unclassified
