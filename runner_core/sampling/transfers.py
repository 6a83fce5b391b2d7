"""A step's copies between the host and the device. Each copy is a launch, so a step makes one in each direction."""

from collections.abc import Callable
from itertools import accumulate, islice
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner_strategies import Backend

Arrays = tuple[NDArray[np.generic], ...]


class Inputs:
    """Collects the arrays that the parts of the sampler need on the device."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._staged: list[tuple[Arrays, list[Tensor]]] = []

    def stage(self, *arrays: NDArray[np.generic]) -> list[Tensor]:
        """Returns an empty list, which `upload` fills with the arrays' tensors."""
        tensors: list[Tensor] = []
        self._staged.append((arrays, tensors))
        return tensors

    def upload(self) -> None:
        uploaded = iter(self._backend.upload_all(*(array for arrays, _ in self._staged for array in arrays)))
        for arrays, tensors in self._staged:
            tensors.extend(islice(uploaded, len(arrays)))


class Outputs:
    """Named int32 tensors in one buffer. A result in float32 is written through a view."""

    def __init__(self, backend: Backend, **shapes: tuple[int, ...]) -> None:
        self._backend = backend
        starts = list(accumulate(map(prod, shapes.values()), initial=0))
        self._places = {name: (start, shape) for (name, shape), start in zip(shapes.items(), starts, strict=False)}
        self._buffer = torch.empty(starts[-1], dtype=torch.int32, device=backend.device)

    def __getitem__(self, name: str) -> Tensor:
        return self._part(self._buffer, name)

    def _part(self, buffer: Tensor, name: str) -> Tensor:
        start, shape = self._places[name]
        return buffer[start : start + prod(shape)].view(shape)

    def download(self) -> Callable[[str], Tensor]:
        """Starts the copy to the host. The returned function waits for it, and returns the tensor with a name."""
        wait = self._backend.download(self._buffer)
        return lambda name: self._part(wait(), name)
