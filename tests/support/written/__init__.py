"""Checkpoints from the formats' own writers, and an oracle for each that shares no code with the loaders."""

from support.written.files import NAMES, fixture
from support.written.models import reference, restored
from support.written.sources import source

__all__ = ["NAMES", "fixture", "reference", "restored", "source"]
