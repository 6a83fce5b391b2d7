"""Steady decoding: steps that differ from the one before only in that each request is one position further on."""

from runner_core.schedule import Schedule
from runner_strategies import Batch


class SteadyDecoding:
    """Knows which schedule would continue a decode step.

    A step's Python runs from cold caches, so leaving out what would only give the same answers halves its cost.
    """

    def __init__(self, batch: Batch) -> None:
        self._request_ids = batch.request_ids[:]
        self._tokens = [(request_id, 1) for request_id in batch.request_ids]
        self._next_positions = [position + 1 for position in batch.positions_bound.tolist()]

    @staticmethod
    def can_follow(batch: Batch) -> bool:
        """It cannot follow the last token of a prompt, which a classifier may call decode just once."""
        return batch.num_tokens == len(batch.rows) and bool((batch.positions_bound >= batch.prefill_lens).all())

    def is_continued_by(self, schedule: Schedule) -> bool:
        if schedule.added or schedule.finished or schedule.preempted or schedule.receiving:
            return False
        running = schedule.continuing
        is_next = running.request_ids == self._request_ids and running.computed == self._next_positions
        return is_next and [*schedule.tokens.items()] == self._tokens

    def take_positions(self) -> list[int]:
        """Returns the positions of the step that continues it, and then expects those after them."""
        positions = self._next_positions
        self._next_positions = [position + 1 for position in positions]
        return positions
