"""Whatever the scheduler does to a request, its output is what it would be alone."""

import pytest

from support.checkpoints import tiny
from support.engines import engine, greedy
from support.oracle import assert_matches, prompts

WATCHED = {"strategies": {"classify": ["watcher", "decode"]}}


@pytest.fixture(
    scope="module",
    params=[(True, "static_buffers"), (False, "static_buffers"), (True, "host_params")],
    ids=lambda param: f"{'async' if param[0] else 'sync'}-{param[1]}",
)
def shared(request):
    overlapped, update = request.param
    profile = {"strategies": {**WATCHED["strategies"], "graph_update": update}}
    with engine(tiny("llama"), profile, async_scheduling=overlapped, num_gpu_blocks_override=20) as running:
        yield running


@pytest.fixture
def e(shared):
    shared.step(2)  # an asynchronous engine learns a step late that its last requests have finished
    assert shared.llm.reset_prefix_cache()
    shared.poison()
    shared.watcher = shared.runner.selection.plugins["watcher"]
    shared.watcher.events.clear()
    shared.watcher.batches.clear()
    return shared


def test_requests_join_and_leave_a_running_batch(e):
    finished = []
    for index, prompt in enumerate(prompts(3, 40, 1, 70, 9, 22, 5, 16, 17, 2)):
        e.add(str(index), prompt, greedy(4 + 3 * (index % 4)))
        finished += e.step(2)
    finished += e.drain()
    assert len(finished) == 10
    assert_matches(tiny("llama"), finished)
    assert any(0 < batch.num_decodes < len(batch.rows) for batch in e.watcher.batches)


def test_a_short_prompt_or_last_chunk_is_never_taken_for_decode(e):
    e.add("running", prompts(4)[0], greedy(30))
    e.step(3)
    for index, prompt in enumerate(prompts(1, 2, 3, 64)):  # beside one decode, 64 leaves a chunk of one token
        e.add(str(index), prompt, greedy(1))
        assert_matches(tiny("llama"), e.step(4))
    assert_matches(tiny("llama"), e.drain())
    short = [batch for batch in e.watcher.batches if batch.query_lens.tolist() == [1, 1]]
    assert len(short) >= 2
    assert all(batch.num_decodes == 1 for batch in short)


def test_a_cached_prefix_is_not_computed_again(e):
    common, *tails = prompts(48, 5, 20, 1)
    e.generate([common + tails[0]])
    outputs = e.generate([common + tail for tail in tails])
    assert [output.num_cached_tokens for output in outputs] == [48, 48, 48]
    assert_matches(tiny("llama"), outputs)


def test_preemption_loses_and_doubles_no_token(e):
    before = e.stats["preemptions"]
    outputs = e.generate(prompts(*[30] * 6), greedy(60))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [60] * 6
    assert_matches(tiny("llama"), outputs)
    preempted = [event for event in e.watcher.events if event[0] == "preempted"]
    assert e.stats["preemptions"] - before == len(preempted) > 0
    assert e.watcher.events.count(("added", preempted[0][1])) >= 2


@pytest.mark.parametrize(
    "options", [{"temperature": 1.0, "seed": 5}, {"frequency_penalty": 1.0, "repetition_penalty": 1.3}]
)
def test_sampling_state_survives_preemption(e, options):
    inputs, before = prompts(*[30] * 6), e.stats["preemptions"]
    together = e.tokens(inputs, greedy(60, **options))
    assert e.stats["preemptions"] > before
    assert together == [e.tokens([prompt], greedy(60, **options))[0] for prompt in inputs]


def test_an_aborted_request_frees_its_row_and_its_id(e):
    first, second, other = prompts(100, 12, 7)
    e.add("other", other, greedy(20))
    e.add("reused", first)
    e.step()
    e.llm.llm_engine.abort_request(["reused"])
    e.add("reused", second)
    finished = e.drain()
    assert sorted(len(output.prompt_token_ids) for output in finished) == [7, 12]
    assert_matches(tiny("llama"), finished)
    e.step(2)
    assert e.stats["running_requests"] == 0
    assert [event[0] for event in e.watcher.events].count("finished") == 3


def test_a_request_may_fill_the_context(e):
    outputs = e.generate(prompts(250, 255), greedy(50))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [6, 1]
    assert_matches(tiny("llama"), outputs)
