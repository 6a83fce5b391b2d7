"""Collectives through memory that the ranks of one machine share. kernels/mailboxes.c moves the data.

The memory is a file without a name, so the system frees it with the last rank, however that ends.
"""

import fcntl
import mmap
import os
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner_backends.cpu.library import Library
from runner_graph import recording
from runner_strategies import Group

ALIGNMENT = 64  # bytes


class SharedMemory:
    """A `Transport` whose collectives are native launches. It keeps `file` open for as long as it lives."""

    def __init__(self, library: Library, group: Group, file: int, timeout_seconds: float) -> None:
        weakref.finalize(self, os.close, file)
        _, self._slots, self._slot_bytes = library.mailbox_sizes
        self._library, self._rank = library, group.rank
        self._mailboxes = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8).view(group.size, -1)
        fcntl.lockf(file, fcntl.LOCK_EX, 1, group.rank)  # the system releases it when this process ends
        self._link = self._mailboxes, group.rank, file, float(timeout_seconds)
        self._posted = 0
        self._uncollected: deque[tuple[Any, ...]] = deque()
        self._graph: object = None  # a weak reference to the graph in which those were posted, if there is one

    @property
    def bytes_sent(self) -> int:
        """See `Transport.bytes_sent`."""
        return int(self._mailboxes[self._rank, :8].view(torch.int64))

    def exchange(
        self, out: Tensor, x: Tensor, *, summed: bool = False, counts: tuple[Tensor, Tensor] | None = None
    ) -> Callable[[], None]:
        """See `Transport.exchange`. A tensor that is larger than a slot travels as several messages."""
        self._forget_failed_capture()
        sent, arriving = counts or (None, None)
        row_bytes = x.nbytes // x.shape[:2].numel() if counts else 0
        kind = len(x) > 1, summed  # `scattered` and `summed` in mailboxes.c
        out, x = (each.view(len(each), each.shape[1:].numel()) for each in (out, x))
        if not summed:
            out, x = out.view(torch.uint8), x.view(torch.uint8)
        step = self._slot_bytes // len(x) // ALIGNMENT * ALIGNMENT // x.itemsize
        for first in range(0, x.shape[1], step):
            self._collect(self._posted + 1 - self._slots)  # this frees a slot of the ring
            columns, place = slice(first, first + step), (row_bytes, first * x.itemsize)
            self._library.launch("post_message", *self._link, *kind, x[:, columns], sent, *place)
            self._uncollected.append((*kind, out[:, columns], arriving, *place))
            self._posted += 1
        posted = self._posted
        return lambda: self._collect(posted)

    def _collect(self, messages: int) -> None:
        """Collects in order, until that many messages have been collected in all."""
        while self._posted - len(self._uncollected) < messages:
            self._library.launch("collect_message", *self._link, *self._uncollected.popleft())

    def _forget_failed_capture(self) -> None:
        """A capture that was refused may have recorded a post, which never runs, and not its collection."""
        graph = recording()
        current = None if graph is None else weakref.ref(graph)  # an id could be that of a freed graph too
        if current != self._graph:
            self._uncollected.clear()
            self._graph = current


def _create(size: int) -> tuple[int, str, str] | None:
    """The file, the path under which other processes find it, and a name that no other file has."""
    if not hasattr(os, "memfd_create"):
        return None
    file = os.memfd_create(name := f"runner-core-{uuid.uuid4()}")
    os.ftruncate(file, size)
    return file, f"/proc/{os.getpid()}/fd/{file}", name


def _open(path: str, name: str) -> int | None:
    """On another machine, or in another container, the path leads nowhere or to another file."""
    try:
        return os.open(path, os.O_RDWR) if name in os.readlink(path) else None
    except OSError:
        return None


def connect(library: Library, group: Group, timeout_seconds: float) -> SharedMemory | None:
    """The transport, if every rank of the group can open the first rank's memory."""
    created = group.gather_objects(_create(group.size * library.mailbox_sizes[0]) if group.rank == 0 else None)[0]
    if created is None:
        return None
    file = created[0] if group.rank == 0 else _open(*created[1:])
    transport = None if file is None else SharedMemory(library, group, file, timeout_seconds)
    return transport if all(group.gather_objects(transport is not None)) else None
