"""Meta tensors that pass for CUDA tensors, and the rules by which torch's operators launch, copy and wait."""

import weakref

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cuda_dry_run import wheel
from cuda_dry_run.ledger import LEDGER
from runner_graph.interception import ALLOCATIONS, UNDECLARED_VIEWS

aten = torch.ops.aten
GPU, META = torch.device("cuda", 0), torch.device("meta")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The host needs these operators' results, or the size of them.
READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
NO_KERNEL = {*ALLOCATIONS, *UNDECLARED_VIEWS, aten.set_, aten.resize_, aten.record_stream}
_pinned = weakref.WeakSet()


def _is_host(value):
    """A scalar tensor does not count, as a kernel takes it by value."""
    return isinstance(value, Tensor) and value.is_cpu and value.dim() > 0


def _pin(tensor):
    _pinned.add(tensor.untyped_storage())
    return tensor


def _copy(source, to_gpu, target, non_blocking):
    """A copy between the host and the GPU. It returns at once only if it is asked to, and the host's side is pinned."""
    host = source if to_gpu else target
    if not (non_blocking and host.untyped_storage() in _pinned):
        LEDGER.wait(*(("blocking copy", "to the GPU") if to_gpu else ("host read", "a blocking copy from the GPU")))
    LEDGER.launch("upload" if to_gpu else "download")
    return target if to_gpu else target.zero_()


class OnGpu(TorchDispatchMode):
    is_inside = False  # of an operator, whose shape rule must see meta tensors for what they are

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE):
            with self:
                if func.overloadpacket is aten.to:  # so that it sees that a tensor is on the GPU already
                    args, kwargs = tree_map_only(torch.device, _real_device, (args, kwargs))
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if func.namespace == "vllm":  # written in Python, so its own launches can be seen
            with self:
                return func._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        self.is_inside = True
        try:
            if kwargs.get("device") is not None:
                kwargs["device"] = _real_device(kwargs["device"])
            if kwargs.pop("pin_memory", False):
                return _pin(func(*args, **kwargs))
            return self._run(func, args, kwargs)
        finally:
            self.is_inside = False

    def _run(self, func, args, kwargs):
        operator = func.overloadpacket
        if operator is aten._pin_memory:
            return _pin(args[0].clone())
        if operator is aten.is_pinned:
            return args[0].untyped_storage() in _pinned
        if func.namespace in wheel.NAMESPACES:
            return wheel.call(func, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not (kwargs.get("device") == META or any(tensor.is_meta for tensor in tensors)):
            return func(*args, **kwargs)
        if operator is aten._to_copy and (device := kwargs.get("device") or args[0].device) != args[0].device:
            target = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=device)
            return _copy(args[0], device == META, _pin(target), kwargs.get("non_blocking"))
        if operator is aten.copy_ and args[0].is_meta != args[1].is_meta:
            return _copy(args[1], args[0].is_meta, args[0], args[2:] == (True,) or kwargs.get("non_blocking"))
        return self._launch(func, args, kwargs, tensors)

    def _launch(self, func, args, kwargs, tensors):
        operator = func.overloadpacket
        if operator in READS or (func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
            LEDGER.wait("host read", operator.__name__)
            return _unknown(func, args, kwargs)
        if operator in INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                LEDGER.wait("host read", "indexing with a mask")
                return _unknown(func, args, kwargs)
            if any(map(_is_host, args[1])):
                LEDGER.wait("blocking copy", "indices from the host")
        elif any(map(_is_host, tensors)) and operator not in NO_KERNEL:
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        result = func(*args, **kwargs)
        is_empty = isinstance(result, Tensor) and result.numel() == 0
        if not (operator in NO_KERNEL or torch.Tag.inplace_view in func.tags or is_empty):
            LEDGER.launch(f"{func.namespace}.{operator.__name__}")
        return result


def _real_device(device):
    return META if device.type == "cuda" else device


def _unknown(func, args, kwargs):
    """A result that depends on values, as if all were zero. The run goes on, so that it finds every fault."""
    args, kwargs = tree_map_only(Tensor, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), (args, kwargs))
    return tree_map_only(Tensor, lambda tensor: tensor.to(META), func(*args, **kwargs))


def install():
    mode, base = OnGpu(), torch._C.TensorBase

    def is_on_gpu(tensor):
        return base.is_meta.__get__(tensor) and not mode.is_inside

    def tolist(tensor):
        return base.tolist(tensor.cpu())

    def lists_as_tensors(index):
        """torch would make these on the host too, and then copy them."""
        parts = index if isinstance(index, tuple) else (index,)
        return tuple(torch.tensor(part, dtype=torch.long) if isinstance(part, list) else part for part in parts)

    def get_item(tensor, index):
        return base.__getitem__(tensor, lists_as_tensors(index) if is_on_gpu(tensor) else index)

    def set_item(tensor, index, value):
        if is_on_gpu(tensor):
            index = lists_as_tensors(index)
            if isinstance(value, int | float):  # for a CUDA tensor, torch makes a scalar on the host
                value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
        base.__setitem__(tensor, index, value)

    Tensor.device = property(lambda tensor: GPU if is_on_gpu(tensor) else base.device.__get__(tensor))
    Tensor.is_cuda = property(is_on_gpu)
    Tensor.tolist, Tensor.__getitem__, Tensor.__setitem__ = tolist, get_item, set_item
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=GPU)` shows as the copy that it is
    torch._C._ensureCUDADeviceGuardSet()
    mode.__enter__()
