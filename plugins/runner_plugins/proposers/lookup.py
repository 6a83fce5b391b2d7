"""What the proposers that look drafts up in text have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner_plugins.proposers.text_index import TextIndex
from runner_strategies import Backend, Drafts, EngineTraits, Proposer, Verified, hookimpl


class LookupProposer(Proposer, ABC):
    """Keeps an index of each running request's text, and reads only the tokens that are new in a step."""

    max_drafts = 16
    key_lengths: Sequence[int]  # of the indices

    def __init__(self, options: Any, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        self.texts: dict[int, TextIndex] = {}  # by row

    @abstractmethod
    def look_up(self, row: int, count: int) -> Sequence[int]:
        """Up to `count` drafts for the request whose text is `texts[row]`."""

    @hookimpl
    def request_rewound(self, row: int) -> None:
        self.texts.pop(row, None)  # tokens that were sampled from the invalid cache will be replaced

    @hookimpl
    def request_preempted(self, row: int) -> None:
        self.texts.pop(row, None)

    @hookimpl
    def request_finished(self, row: int | None) -> None:
        if row is not None:
            self.texts.pop(row, None)

    @hookimpl
    def propose(self, verified: Verified, count: int) -> Drafts | None:
        rows = verified.following.rows.tolist()
        # Reading waits for the device. One that learns must read in every step, since any may be a request's last.
        if not rows or not (count or self.learns):
            return None
        self.texts |= {row: TextIndex(self.key_lengths) for row in rows if row not in self.texts}
        known = np.array([len(self.texts[row]) for row in rows])
        for row, tokens in zip(rows, verified.tokens_from(known), strict=True):
            self.texts[row].extend(tokens.tolist())
        found = [self.look_up(row, count) for row in rows] if count else []
        if not any(found):
            return None
        table = np.array([[*tokens, *[0] * (count - len(tokens))] for tokens in found])
        return Drafts(self.backend.upload(table), np.array([len(tokens) for tokens in found]))
