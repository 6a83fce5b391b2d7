"""Proposers that draft with a model. They share one loop, and each holds only its difference."""

from runner_plugins.proposers.draft_model import DraftModel
from runner_plugins.proposers.loop import ModelProposer
from runner_plugins.proposers.proposers import MTP, Eagle, Eagle3

__all__ = ["MTP", "DraftModel", "Eagle", "Eagle3", "ModelProposer"]
