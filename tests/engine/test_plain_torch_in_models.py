"""Models with plain torch between their layers give the same bits in an eager pass as in a graph, where they must."""

from runner_core import model_path
from support.engines import engine, greedy
from support.families import tiny_checkpoint
from support.oracle import prompts

INPUTS = prompts(1, 5, 23, 50)


def test_a_verified_replay_is_compared_with_the_same_arithmetic(monkeypatch):
    same = []
    monkeypatch.setattr(
        model_path, "require_equal", lambda ours, eager, *_: same.append(ours.hidden.equal(eager.hidden))
    )
    with engine(tiny_checkpoint("phi3"), {"graph": {"sizes": [4], "token_sizes": [64], "verify": 1}}) as e:
        e.generate(INPUTS, greedy(3))
    assert set(same) == {True}
