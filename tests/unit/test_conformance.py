"""The kit passes our plugins, and catches each broken one for the right reason."""

import sys

import pytest
import torch

import broken_plugins
import runner_core
from runner_backends.reference import ReferenceBackend
from runner_core import conformance, registry
from runner_core.conformance import operations
from runner_strategies import Backend, Partial, kernel
from support.marks import few_schedules_then_all
from support.processes import run

OURS = [name for name, (entry, *_) in registry.installed().items() if entry.module.startswith("runner_")]
NEED_VLLM = ["draft_lm_head", "fp8", "compressed_tensors", "dense_layers", "experts"]
OURS = [name for name in OURS if name not in ("cuda", "npu", *NEED_VLLM)]  # tests/accelerators has the first two
WRONG_NUMBERS, OTHER_DRAFTS = "has the logprobs", "when it ran alone"


@few_schedules_then_all
@pytest.mark.parametrize("name", OURS)
def test_our_plugins_pass(name):
    runner_core.check(name)


@pytest.mark.parametrize(
    ("name", "symptom"),
    {
        "PrefillTakenForDecode": "fresh prompt .* classified as decode",
        "PaddingSlotWraps": f"no token of the step goes there|{WRONG_NUMBERS}",
        "DraftsAdvancePadding": "cache drafter.0 changed",
        "StaleAfterTheBatchShrinks": OTHER_DRAFTS,
        "StaleHostLengths": WRONG_NUMBERS,
        "MasksByMultiplying": r"logprobs \[nan",
        "IgnoresTheDraftersLimit": "beyond the drafter's",
        "SlotBufferTooSmall": "failed in build_metadata: RuntimeError",
        "UnbudgetedScratch": "scratch_bytes is 0",
        "AssumesEvenQueries": WRONG_NUMBERS,
        "LaterDraftsReadAnotherRequest": OTHER_DRAFTS,
        "DraftStepsShareLengths": OTHER_DRAFTS,
        "StateMissingAfterHandOff": f"{OTHER_DRAFTS}\n.*received=True",
        "StateMissingAfterPrefixHit": f"{OTHER_DRAFTS}\n.*cached=",
        "StateOutlivesPreemption": f"{OTHER_DRAFTS}\n.*preempted_after=",
        "PlaceholdersAsDrafts": "not all ids",
        "RecomputedTokenTakenForPrefill": "classified as prefill\n.*received=True",
        "DraftsPassTheLengthLimit": "failed in propose: IndexError",
        "EmptyShardSpoilsTheMerge": r"on rank ., .*logprobs \[nan",
        "StaleLengthsAfterRejection": f"{WRONG_NUMBERS}.*\n.*overlapped=True",
        "SlotBeyondTheCache": "'slotbeyondthecache' failed in write_kv: the slot 1048576 is out of range",
        "BlockBeyondTheCache": "'blockbeyondthecache' failed in paged_attention: the block 1048576 is out of range",
        "LengthBeyondTheTable": "'lengthbeyondthetable' failed in paged_attention: the length .* is out of range",
        "BareTensorAsDrafts": "'baretensorasdrafts' failed in propose: it must return Drafts or None, not Tensor",
        "NumpyDrafts": "'numpydrafts' failed in propose: Drafts.tokens must be a tensor, not ndarray",
        "FloatDrafts": "'floatdrafts' failed in propose: Drafts.tokens must be integers",
        "TooManyLengths": "'toomanylengths' failed in propose: Drafts.lengths must be . integers",
        "BatchAsShare": "'batchasshare' failed in split: it must return Share or None, not Batch",
    }.items(),
)
def test_a_broken_plugin_is_caught(name, symptom, monkeypatch):
    monkeypatch.setattr(conformance, "SHRINKING_SECONDS", 0)
    with pytest.raises(AssertionError, match=symptom):
        runner_core.check(getattr(broken_plugins, name))


@pytest.mark.parametrize("name", NEED_VLLM)
def test_what_the_kit_cannot_check_is_not_called_passed(name):
    with pytest.warns(UserWarning, match=f"{name}: not checked"):
        runner_core.check(name)


def test_the_failing_case_is_the_smallest():
    with pytest.raises(AssertionError, match=r"case: Case\(family='gqa', requests=\(Request\(prompt=2, output=1, rec"):
        runner_core.check(broken_plugins.RecomputedTokenTakenForPrefill)


def test_a_state_that_is_not_rolled_back_shows_only_with_drafts():
    with pytest.raises(AssertionError, match=f"{WRONG_NUMBERS}.*\n.*family='gdn'.*proposer="):
        runner_core.check(broken_plugins.ForgetsToRollBack)


def test_the_command_needs_no_vllm():
    script = "import sys; sys.modules['vllm'] = None; from runner_core.cli import main; sys.exit(main(sys.argv[1:]))"
    result = run(sys.executable, "-c", script, "check", "--profile", "ngram", HF_HUB_OFFLINE="1")
    assert (result.returncode, result.stdout) == (0, "cpu: passed\nngram: passed\n")


def test_a_backends_wrong_operation_is_named():
    class SwapsTheParts(ReferenceBackend):
        def merge(self, first, second):
            return super().merge(Partial(first.out, second.lse), Partial(second.out, first.lse))

    with pytest.raises(AssertionError, match=r"reference:\n  expanded attention, merged, in torch\.float32: off by"):
        runner_core.check(SwapsTheParts)


@pytest.mark.parametrize(("dtype", "block"), [(torch.float32, 64), (torch.float16, None)])
def test_a_backend_is_checked_only_in_a_type_that_it_has(dtype, block, monkeypatch):
    class OneType(ReferenceBackend):
        dtypes, block_size = (dtype,), block

        @kernel(Backend.normalize, when=lambda x: x.dtype != dtype)
        def other_type(self, x, norm):
            raise TypeError(f"it has no {x.dtype}")

    monkeypatch.setattr(operations, "CHECKS", {"norms": operations.CHECKS["norms, activations and rope"]})
    monkeypatch.setattr(conformance, "SCHEDULES", 1)
    monkeypatch.setattr(conformance, "SHRINKING_SECONDS", 0)
    runner_core.check(OneType)
