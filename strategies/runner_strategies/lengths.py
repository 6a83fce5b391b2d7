"""The lengths and the starts of packed runs, such as a batch's queries."""

import numpy as np
from attrs import define
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
"""An array of int64 on the host."""


def starts_of(lengths: Ints) -> Ints:
    """Returns the start of each packed run, and then the total: lengths [2, 3] give [0, 2, 5].

    Other projects call this `cu_seqlens` or `indptr`.
    """
    starts = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.add.accumulate(lengths, out=starts[1:])
    return starts


@define(eq=False)
class Lengths:
    """Integers on the device, with a copy on the host that is fetched only when asked for."""

    device: Tensor
    """The values, as a tensor on the device."""
    known: Ints | None = None
    """The same values on the host, or None if the host does not have them yet."""
    longest_run: int | None = None
    """If the values are the starts of packed runs, a bound on the length of one run. None if there is no bound.

    In a graph it is the bound at capture, and holds for every replay.
    """

    def on_host(self) -> list[int]:
        """Returns the values as a list. If `known` is None, this waits for the device and fills it in."""
        if self.known is None:
            self.known = self.device.cpu().numpy().copy()
        values: list[int] = self.known.tolist()
        return values

    def first(self, count: int) -> "Lengths":
        """Returns a view of the first `count` values."""
        return Lengths(self.device[:count], None if self.known is None else self.known[:count], self.longest_run)
