"""Streams, events and ACL graphs. It computes at once, and raises where a device would hang or misread."""

import functools
import importlib.machinery
import os
import sys
import tempfile
import types
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from torch.utils._python_dispatch import _disable_current_modes

from runner_backends.host.memory import host_memory
from runner_backends.npu import graphs
from runner_graph import HostGraphPool
from runner_graph.host import recording, unrecorded
from support.streams import OrderedStream

DEVICE_FILE = "emulated-davinci"  # a process that has opened the device holds such a file, as it would /dev/davinci0
WITHOUT_OPENING = {"is_available", "is_initialized", "device_count", "empty_cache"}


class Hang(AssertionError):
    pass


def _hold_device_file():
    os.unlink(tempfile.mkstemp(prefix=DEVICE_FILE)[1])  # its descriptor stays open


def has_opened_the_device(pid):
    links = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # closed since it was listed
            links.append(os.readlink(link))
    return any(DEVICE_FILE in link for link in links)


class Stream(OrderedStream):
    def __init__(self, is_default=False):
        super().__init__()
        if not is_default:
            Device.current.open()
        self.waited_after = -1  # this many replays

    def wait_stream(self, other):
        super().wait_stream(other)
        self.waited_after = Device.current.replays


class Event:
    """Waits for what was queued before it, whatever another thread has queued since."""

    def record(self):
        Device.current.open()
        self.behind_a_stall = Device.current.stalled is not None

    def synchronize(self):
        if self.behind_a_stall:
            Device.current.synchronize()


class ExternalEvent:
    """A graph stops at its wait until another stream records it."""

    def __init__(self):
        self.steps, self.graph = [], None

    def wait(self, stream):
        self.steps.append("wait")
        self.graph = Device.current.capturing
        self.graph.events.append(self)

    def reset(self, stream):
        self.steps.append("reset")

    def record(self, stream):
        device = Device.current
        if stream.waited_after != device.replays - 1:
            raise Hang("an event was recorded without waiting for the replay before")
        assert device.stalled is self.graph, "the stand-in knows only updates that follow their replay"
        self.graph.unrecorded.remove(self)
        device.proceed()


class Task:
    """A launch whose arguments, host lists included, stay as they were until an update."""

    def __init__(self, stream, call):
        self.stream, self.call = stream, call

    def run(self):
        with _disable_current_modes():  # the stand-in's own arithmetic is not the device's
            self.call()


class NPUGraph:
    def __init__(self):
        self.events, self.unrecorded, self.recorded = [], set(), None

    def replay(self):
        device = Device.current
        device.synchronize()
        device.replays += 1
        device.stalled, self.unrecorded = self, set(self.events)
        device.proceed()


class Device:
    current = None

    def __init__(self):
        Device.current = self
        self.calls = Counter()  # by operator, and for attention by its route too
        self.nz = set()  # addresses of weights that were cast
        self.workspaces = set()  # addresses
        self.replays, self.stalled = 0, None
        self.capturing, self.updating, self.update_stream = None, None, None
        self._stream, self._pools = Stream(is_default=True), []
        self.config = types.SimpleNamespace(allow_internal_format=False)
        self._opened_by = None
        self._second_streams = set()
        self.soc_version = 220  # an Atlas A2

    def open(self):
        """As torch_npu, which starts on first use, and cannot start again in a child that was forked after that."""
        if self._opened_by is None:
            self._opened_by = os.getpid()
            _hold_device_file()
        elif self._opened_by != os.getpid():
            raise RuntimeError("Cannot re-initialize NPU in forked subprocess")

    def is_initialized(self):
        return self._opened_by == os.getpid()

    def device_count(self):
        return 1

    def get_device_name(self):
        return "emulated Ascend"

    def get_soc_version(self):
        return self.soc_version

    def current_device(self):
        return 0

    def set_device(self, device):
        assert torch.device(device).index in (None, 0)

    def proceed(self):
        if not self.stalled.unrecorded:
            graph, self.stalled = self.stalled, None
            graph.recorded.replay()

    def synchronize(self):
        if self.stalled:
            raise Hang("a replay still waits for an event that nobody recorded")

    def is_available(self):
        return True

    def empty_cache(self):
        pass

    def mem_get_info(self):
        return 1 << 30, host_memory().total

    def memory_reserved(self):
        return sum(pool.size for pool in self._pools)

    def current_stream(self):
        return self._stream

    @contextmanager
    def stream(self, stream):
        """The stream for a graph's updates has rules of its own."""
        is_for_updates = stream in graphs._streams(sys.modules["torch_npu"].npu)
        self._second_streams |= set() if is_for_updates else {stream}
        with nullcontext() if is_for_updates else stream.beside(self._stream), self._on(stream):
            yield

    @contextmanager
    def _on(self, stream):
        before, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = before

    def graph_pool_handle(self):
        self._pools.append(HostGraphPool())
        return self._pools[-1]

    @contextmanager
    def graph(self, graph, pool, stream, auto_dispatch_capture=False, capture_error_mode="global"):
        assert stream is not self._stream, "the default stream cannot be captured"
        self.capturing = graph
        with self._on(stream), pool.record() as graph.recorded:
            yield
        for second in self._second_streams:
            second.require_joined()
        self.capturing = None

    def graph_task_group_begin(self, stream):
        assert self.capturing.events[-1].steps == ["wait", "reset"], "a task must follow its event's wait and reset"
        self._nodes_before = len(recording()._nodes)

    def graph_task_group_end(self, stream):
        nodes = recording()._nodes
        assert len(nodes) == self._nodes_before + 1, "a task group holds one launch"
        task = Task(stream, nodes.pop()[1])
        nodes.append((False, task.run))
        return task

    def graph_task_update_begin(self, stream, task):
        assert stream is self._stream, "the launch would go to another stream"
        assert stream is not task.stream, "the update stream must not be the capture stream"
        if (self.update_stream or stream) is not stream:
            raise Hang("two update streams deadlock")
        self.updating, self.update_stream = task, stream

    def graph_task_update_end(self, stream):
        assert self.updating is None, "an update must reissue its launch"

    def weak(self, tensor):
        with unrecorded():
            return next((pool.weak(tensor) for pool in self._pools if pool.holds(tensor)), tensor)


def torch_npu_module(device):
    def opening(function):
        @functools.wraps(function)
        def opened(*arguments, **keywords):
            device.open()
            return function(*arguments, **keywords)

        return opened

    torch.Tensor.npu = torch.Tensor.pin_memory = opening(lambda tensor: tensor)
    npu = types.ModuleType("torch_npu.npu")
    for name in (name for name in vars(Device) if callable(getattr(device, name)) and not name.startswith("_")):
        setattr(npu, name, getattr(device, name) if name in WITHOUT_OPENING else opening(getattr(device, name)))
    vars(npu).update({kind.__name__: kind for kind in (Stream, Event, ExternalEvent, NPUGraph)}, config=device.config)
    module = types.ModuleType("torch_npu")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    module.npu, module._C = npu, types.SimpleNamespace(_weak_ref_tensor=device.weak)
    return module
