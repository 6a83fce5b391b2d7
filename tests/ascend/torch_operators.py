"""What ordinary torch operators do on an Atlas A2 or A3: which types they take, and which run on the slow AI CPU.

A type is taken if torch_npu's tables of native APIs or the operator's own check in CANN lists it. The choice of
processor is that of CANN's `op_api` sources. An operator that the wheel does not implement runs on the host.
"""

import functools
import re
import traceback
import zipfile

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ascend import formats, wheel

FLOATS = {torch.float32, torch.float16, torch.bfloat16}
BYTES, INT16, INT32, INT64 = {torch.int8, torch.uint8}, {torch.int16}, {torch.int32}, {torch.int64}
BOOL, DOUBLE = {torch.bool}, {torch.float64}
INTEGERS = BYTES | INT16 | INT32 | INT64
NUMBERS = FLOATS | DOUBLE | INTEGERS
SHIFTS = "lshift rshift ilshift irshift bitwise_left_shift bitwise_right_shift"


def _by_name(table):
    return {name: types for names, types in table.items() for name in names.split()}


# By the type of the first operand.
TAKES = _by_name(
    {
        "cumprod argmax argmin topk clamp clamp_min clamp_max searchsorted mean": NUMBERS,
        "exp expm1": FLOATS | DOUBLE | INT64 | BOOL,
        "max.dim min.dim": FLOATS | INT64 | BOOL,
        "masked_fill": FLOATS | {torch.int8} | INT32 | INT64 | BOOL,
        "index_fill": FLOATS | INT32 | INT64 | BOOL,
        "neg": FLOATS | DOUBLE | {torch.int8} | INT32 | INT64,
        "remainder": FLOATS | DOUBLE | INT16 | INT32 | INT64,
        "softmax log_softmax": FLOATS | DOUBLE,
        "mm bmm addmm": FLOATS,
        f"bincount {SHIFTS}": INTEGERS,
    }
)
# By the type in which the operator computes. Any other type goes to the AI CPU.
ON_AI_CORE = _by_name(
    {
        f"cumprod cummax searchsorted {SHIFTS}": set(),
        "cumsum": FLOATS | INT32,
        "sort topk": FLOATS,
        "floor_divide pow": FLOATS | BYTES | INT32,
        "masked_fill": FLOATS | {torch.int8} | INT32 | BOOL,
        "scatter scatter_add": FLOATS | BYTES | INT32 | BOOL,
        "index_add": FLOATS | INT16 | INT32,
        "argmax": FLOATS | INT32 | INT64,
        "argmin": FLOATS | INT64,
        "add sub rsub mul eq ne lt le gt ge where": FLOATS | BYTES | INT32 | INT64 | BOOL,
        "maximum minimum": FLOATS | {torch.int8} | INT32 | INT64 | BOOL,
        "bitwise_and bitwise_or bitwise_xor": INT16 | INT32 | INT64 | BOOL,
        "div exp log log1p sin cos rsqrt sigmoid softmax log_softmax": FLOATS,
    }
)
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
RETURN_INDICES = {"sort", "topk", "argmax", "argmin", "cummax", "searchsorted"}
COMPOSITE, GENERIC = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.CompositeExplicitAutograd


class Rejected(AssertionError):
    """The device would raise an error."""


class OffTheAiCore(AssertionError):
    """The device would give the right answer, but from its AI CPU or from the host."""


@functools.cache
def _implemented():
    """The names of the operators for which the wheel has a kernel."""
    wheel.contents()  # downloads it
    with zipfile.ZipFile(next(wheel.FOLDER.glob(f"torch_npu-{wheel.VERSION}-*.whl"))) as archive:
        listing = archive.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    return {name.strip("_") for name in re.findall(r"^(?:- |  )(?:func: )?(\w+)", listing, re.MULTILINE)}


def _computes_in(name, args, result):
    if name in COMPARISONS:
        return torch.result_type(*args[:2])
    return args[0].dtype if name in RETURN_INDICES else result.dtype


def _has_uneven_indices(indices):
    """The AI Core takes index tensors of one shape, for adjacent dimensions."""
    places = [place for place, index in enumerate(indices) if index is not None]
    return len({indices[place].shape for place in places}) > 1 or places[-1] - places[0] >= len(places)


def _why_slow(func, name, args, kwargs, result):
    if name not in _implemented() and not func.has_kernel_for_dispatch_key(GENERIC):
        return f"{name} runs on the host"
    if name == "div" and kwargs.get("rounding_mode"):
        name = "floor_divide"
    if name in ON_AI_CORE and (dtype := _computes_in(name, args, result)) not in ON_AI_CORE[name]:
        return f"{name} of {dtype} runs on the AI CPU"
    if name in ("index", "index_put") and _has_uneven_indices(args[1]):
        return f"{name} with indices of unequal shapes, or with a gap between them, runs on the AI CPU"
    return None


def _caller():
    """The innermost line outside torch, the graphs and this emulation."""
    skipped = "/torch/", "/tests/ascend/", "/runner_graph/"
    frames = (pair for pair in traceback.walk_stack(None) if not any(s in pair[0].f_code.co_filename for s in skipped))
    frame, line = next(frames)
    return f"{frame.f_code.co_filename}:{line}"


@functools.cache
def _name(func):
    """One name for an operator's variants. It is None for a view, and for what is not torch's own."""
    return func.overloadpacket.__name__.strip("_") if func.namespace == "aten" and not func.is_view else None


class DeviceRules(TorchDispatchMode):
    """Holds every torch operator inside the block to the device's rules."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if (name := _name(func)) is None:
            return func(*args, **kwargs)
        taken = TAKES.get(name) or TAKES.get(func.__name__)
        if taken and isinstance(args[0], torch.Tensor) and args[0].dtype not in taken:
            raise Rejected(f"{name} does not take {args[0].dtype}, at {_caller()}")
        if name in ("index_select", "index_copy") and formats.is_nz(args[0]):
            raise Rejected(f"{name} would take a weight in NZ for a plain one, at {_caller()}")
        result = func(*args, **kwargs)
        if why := _why_slow(func, name, args, kwargs, result):
            raise OffTheAiCore(f"{why}, at {_caller()}")
        return result
