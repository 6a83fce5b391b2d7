"""The rules of a second stream, for the stand-ins of both accelerators. They compute at once, so nothing races."""

import weakref
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class MissingWait(AssertionError):
    pass


class _Unfinished(torch.Tensor):
    """The class of a tensor that a stream has made, until another stream has waited for that one."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise MissingWait(f"{getattr(func, '__name__', func)} uses a result of another stream without waiting for it")


class _NotingResults(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.made, self._storages = [], weakref.WeakSet()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            given = [leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if type(leaf) is torch.Tensor]
            for tensor in (leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor):
                storage = tensor.untyped_storage()
                if storage in self._storages or not any(storage is other for other in given):
                    self._storages.add(storage)
                    self.made.append(weakref.ref(tensor))
        return result


class OrderedStream:
    forks = 0  # how often any stream has worked beside another

    def __init__(self):
        self._follows, self._unfinished = None, None

    def wait_stream(self, other):
        assert other is not self
        self._follows = other
        for tensor in filter(lambda each: each is not None, (reference() for reference in other._unfinished or ())):
            tensor.__class__ = torch.Tensor
        other._unfinished = None

    @contextmanager
    def beside(self, main):
        """For the block in which this stream is given work."""
        if self._follows is not main:
            raise MissingWait("a second stream began without waiting for its inputs")
        self.require_joined()
        self._follows, OrderedStream.forks = None, OrderedStream.forks + 1
        with _NotingResults() as noted:
            yield
        self._unfinished = noted.made
        for tensor in filter(lambda each: each is not None, (reference() for reference in noted.made)):
            tensor.__class__ = _Unfinished

    def require_joined(self):
        if self._unfinished is not None:
            raise MissingWait("nothing has waited for the second stream's work")
