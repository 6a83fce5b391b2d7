"""What ranks do while they have no request, and that pipeline stages work at the same time."""

import os
import time
from pathlib import Path

import psutil
import pytest

from support.checkpoints import tiny
from support.drafters import served
from support.engines import greedy
from support.marks import slow
from support.oracle import assert_matches, prompts
from support.ranks import apart, spread


def _hold_back_the_last_stage(worker, note):
    """Its first pass waits until the first stage has run two. Without overlap, that would never happen."""
    path, is_last, note = worker.runner.target, worker.selection.ranks.pipeline.is_last, Path(note)
    run, worker.runner.seen = path.run, []

    def paced(batch):
        deadline = time.monotonic() + 20
        while is_last and not worker.runner.seen and len(note.read_text()) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        worker.runner.seen.append(len(note.read_text()))
        output = run(batch)
        if not is_last:
            with note.open("a") as file:
                file.write("x")
        return output

    path.run = paced


@apart
def test_a_stage_starts_on_the_next_batch_while_the_last_is_still_at_work(tmp_path):
    (note := tmp_path / "passes").touch()
    with spread(tiny("llama"), None, {"pp": 2}) as e:
        e.on_ranks(_hold_back_the_last_stage, str(note))
        assert_matches(tiny("llama"), e.generate(prompts(60, 61, 62), greedy(4)))
        assert e.on_ranks(lambda worker: worker.runner.seen[0])[1] >= 2


@apart
def test_an_idle_replica_runs_the_passes_that_the_other_needs_and_then_serves():
    pair, profile = served("mtp-mla")
    with spread(pair.target, profile, {"dp": 2, "ep": True}) as e:
        assert_matches(pair.oracle, e.generate(prompts(5, 70), greedy(10), replicas=[0]))
        busy, idle = e.on_ranks("runner_stats")
        assert (idle["steps"], idle["drafted"], busy["drafted"] > 0) == (0, 0, True)
        for count in ("graph_replays", "eager_steps", "pass_tokens", "draft_graph_replays", "draft_pass_tokens"):
            assert idle[count] == busy[count]
        assert idle["padding_tokens"] == idle["pass_tokens"] > 0
        assert_matches(pair.oracle, e.generate(prompts(9), greedy(5), replicas=[1]))


@pytest.mark.parametrize("sizes", [{"tp": 2}, slow({"dp": 2, "ep": True})], ids=str)
@apart
def test_idle_ranks_sleep(sizes):
    """A rank that spins is always runnable, however busy the machine is."""
    with spread(tiny("deepseek_v3"), None, sizes) as e:
        ranks = [psutil.Process(pid) for pid in e.on_ranks(lambda _: os.getpid())]
        e.generate(prompts(5), greedy(3))
        time.sleep(1.5)
        states = [time.sleep(0.01) or rank.status() for _ in range(20) for rank in ranks]
    assert states.count(psutil.STATUS_RUNNING) < len(states) / 4
