"""Speculative proposers. Those with a draft model build on `ModelProposer`, and each holds only its difference."""

from runner_plugins.proposers.draft_model import DraftModel
from runner_plugins.proposers.eagle import Eagle
from runner_plugins.proposers.eagle3 import Eagle3
from runner_plugins.proposers.mtp import MTP
from runner_strategies import ModelProposer

__all__ = ["MTP", "DraftModel", "Eagle", "Eagle3", "ModelProposer"]
