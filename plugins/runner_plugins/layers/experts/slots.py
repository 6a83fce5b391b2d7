"""Which rank holds which experts, and spare slots for copies of them."""

from typing import TypeVar

import numpy as np
import torch
from attrs import asdict, evolve
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies import ExpertMLP, InputQuantization, Ints, Refusal, Weight

Record = TypeVar("Record", Weight, ExpertMLP, InputQuantization)


def experts_by_slot(expert_ranks: Ints, slots_per_rank: int) -> Ints:
    """The expert in each slot, rank by rank. A rank's own experts come first, and then repeat."""
    by_rank = [np.flatnonzero(expert_ranks == rank) for rank in range(expert_ranks.max() + 1)]
    if slots_per_rank < len(by_rank[0]):
        raise Refusal(f"{slots_per_rank} slots on each rank cannot hold {len(expert_ranks)} experts")
    return np.concatenate([np.resize(own, slots_per_rank) for own in by_rank])


def with_spare_slots(record: Record, *, held: int, slots: int) -> Record:
    """A weight or its biases for `held` experts, repeated until there are `slots`."""
    changes: dict[str, object] = {}
    for name, value in asdict(record, recurse=False).items():
        if isinstance(value, InputQuantization):
            changes[name] = with_spare_slots(value, held=held, slots=slots)
        elif isinstance(value, Tensor) and value.shape[:1] == (held,) and slots > held:
            changes[name] = torch.cat([value[: slots - first] for first in range(0, slots, held)])
    return evolve(record, **changes)  # type: ignore[arg-type]


def local_slot_table(slot_ranks: Ints, rank: int) -> NDArray[np.int32]:
    """For `Backend.map_experts`: each slot's index on this rank, or -1."""
    is_local = np.append(slot_ranks == rank, False)
    return np.where(is_local, is_local.cumsum() - 1, -1).astype(np.int32)[:, None]
