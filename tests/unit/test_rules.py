import random

import pytest
import torch

from runner_core.sampling.rules import UNSETTLED, MarkerSearch, RequestLogits


@pytest.mark.parametrize("marker", [[1], [1, 2, 0], [2, 2, 1, 0, 1, 2]])
def test_a_marker_is_found_through_drafts_and_rewinds(marker):
    rng, search, kept = random.Random(0), MarkerSearch(marker, torch.device("cpu")), []
    for step in range(500):
        kept = kept[: len(kept) // 3] if step == 250 else kept + rng.choices(range(3), k=rng.randint(1, 9))
        tokens = kept + rng.choices(range(3), k=rng.randint(0, 16))  # drafts, and cells that were never written
        positions = range(len(kept), min(len(kept) + 8, len(tokens)) + 1)
        ends = [end for end in range(len(marker), len(tokens) + 1) if tokens[end - len(marker) : end] == marker]
        found = search(RequestLogits(None, torch.tensor(positions), torch.tensor(tokens)))
        assert found.tolist() == [max((end for end in ends if end <= at), default=0) for at in positions]


def test_settled_tokens_are_not_read_again():
    search, tokens = MarkerSearch([7], torch.device("cpu")), torch.zeros(5 * UNSETTLED, dtype=torch.int32)
    tokens[3] = 7
    site = RequestLogits(None, torch.tensor([len(tokens)]), tokens)
    assert search(site) == 4
    tokens[UNSETTLED] = 7
    assert search(site) == 4
