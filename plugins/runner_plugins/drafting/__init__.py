"""Proposers that draft with a model. They share one loop, and each holds only its difference."""

from runner_plugins.drafting.draft_model import DraftModel
from runner_plugins.drafting.loop import ModelProposer
from runner_plugins.drafting.proposers import MTP, Eagle, Eagle3

__all__ = ["MTP", "DraftModel", "Eagle", "Eagle3", "ModelProposer"]
