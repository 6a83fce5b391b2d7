import numpy as np

from runner_core.draft_budget import DraftBudget

ONE_PASS, A_PASS_EACH = [0, *[1] * 16], list(range(17))


def chosen(passes, requests=1, most=16, **settings):
    """After many steps in which 7 of 10 drafts that were reached were accepted, on a device with time to spare."""
    budget = DraftBudget(passes, free_tokens=128, draft_cost=0.2, adaptive=True, **settings)
    accepted = np.minimum(np.random.default_rng(0).geometric(0.3, 5000) - 1, 16)
    budget.observe(np.full(5000, 16), accepted)
    return budget.choose(requests, most)


def test_drafts_that_cost_one_pass_are_taken_further():
    assert chosen(A_PASS_EACH) == 3
    assert chosen(ONE_PASS, block_width=17) >= 10


def test_a_wide_block_is_given_up_under_a_load_that_a_narrow_one_bears():
    assert chosen(ONE_PASS, requests=64, block_width=17) == 0
    assert chosen(ONE_PASS, requests=64, block_width=3) > 0


def test_a_limit_for_the_batch_size_holds():
    assert chosen(ONE_PASS, most=2, block_width=17) == 2
