"""Models with plain torch between their layers give the same bits in an eager pass as in a graph, where they must."""

import pytest

from runner_core import model_path
from support.engines import engine, greedy
from support.families import MULTIPLIERS, tiny_checkpoint
from support.marks import slow
from support.oracle import prompts

INPUTS = prompts(1, 5, 23, 50)
CHANGES = {
    "phi3": {"intermediate_size": 83},  # torch computes the end of such a row with other code
    "granite": MULTIPLIERS,
    "gemma2": {},  # it caps its logits with tanh
}


def logprobs(outputs):
    rows = (row for output in outputs for row in output.outputs[0].logprobs)
    return [{token: entry.logprob for token, entry in row.items()} for row in rows]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *(("phi3", "float32"), ("granite", "bfloat16"), ("gemma2", "float32")),
        *(slow("phi3", "bfloat16"), slow("granite", "float32")),
    ],
)
def test_batch_invariance_covers_plain_torch(monkeypatch, family, dtype):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    checkpoint, params = tiny_checkpoint(family, **CHANGES[family]), greedy(4, logprobs=20)
    with engine(checkpoint, {"graph": {"sizes": [4], "token_sizes": [64]}}, dtype=dtype) as e:
        together = logprobs(e.generate(INPUTS, params))
        assert e.stats["graph_replays"] > 0 == e.stats["graph_callbacks"]
    with engine(checkpoint, {"graph": {"mode": "none"}}, dtype=dtype) as e:
        alone = logprobs(e.generate([prompt], params)[0] for prompt in INPUTS)
    assert alone == together


def test_a_verified_replay_is_compared_with_the_same_arithmetic(monkeypatch):
    same = []
    monkeypatch.setattr(
        model_path, "require_equal", lambda ours, eager, *_: same.append(ours.hidden.equal(eager.hidden))
    )
    with engine(tiny_checkpoint("phi3"), {"graph": {"sizes": [4], "token_sizes": [64], "verify": 1}}) as e:
        e.generate(INPUTS, greedy(3))
    assert set(same) == {True}
