"""Loading the compiled kernels, and calling them."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from runner_backends.cpu.packing import Layout
from runner_graph import record_launch
from runner_strategies import Refusal

Instructions = Literal["auto", "portable", "avx2", "avx512", "avx512_bf16"]
INSTRUCTION_SETS: tuple[str, ...] = get_args(Instructions)[1:]  # a processor that has one has those before it

# In the order of the enum in tensor.h.
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn),
    *(torch.int32, torch.int64, torch.uint8, torch.float8_e8m0fnu),
)
_CODES = {dtype: (code, dtype.itemsize) for code, dtype in enumerate(DTYPES)}
_TENSOR = struct.Struct("Q10q")
_ABSENT = bytes(_TENSOR.size)
_LAUNCH = struct.Struct("Qq")  # as in team.c
_INTEGER, _REAL = struct.Struct("q"), struct.Struct("d")
# By their numbers in mailboxes.c and strided.c.
FAILURES = {
    1: "Rank {} of a group has ended, while this one waits for it in a collective",
    2: "Timed out in a collective, while waiting for rank {} of its group",
    3: "Rank {} of a group is in a collective of another size than this rank's",
    4: "An index is out of range, in a lookup of rows in plain torch",
}


def _describe(tensor: Tensor) -> bytes:
    shape, stride = tensor.shape, tensor.stride()
    if len(shape) > 1 and stride[-1] != 1 and shape[-1] > 1:
        raise ValueError(f"a kernel needs dense rows, but a tensor of shape {tuple(shape)} has strides {stride}")
    unused = (0,) * (4 - len(shape))
    return _TENSOR.pack(tensor.data_ptr(), *_CODES[tensor.dtype], *shape, *unused, *stride, *unused)


def _encode(argument: Any) -> bytes:
    if argument is None:
        return _ABSENT
    if isinstance(argument, Tensor):
        return _describe(argument)
    if isinstance(argument, bytes):
        return argument
    return _REAL.pack(argument) if isinstance(argument, float) else _INTEGER.pack(argument)


@cache
def _open(instructions: str) -> ctypes.CDLL:
    spec = find_spec(f"runner_backends.cpu._{instructions}")
    if spec is None or spec.origin is None:
        raise Refusal(f"the {instructions} CPU kernels were not built; install a C compiler with OpenMP and reinstall")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise Refusal(f"the {instructions} CPU kernels do not load: {error}") from error
    library.run.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64
    library.run.restype = ctypes.c_int64
    return library


def _error(failure: int) -> RuntimeError:
    rank, kind = divmod(failure, 256)
    return RuntimeError(FAILURES[kind].format(rank))


def _supported() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _open("portable").instruction_sets()]


def usable_instructions() -> list[str]:
    """The instruction sets that this processor has and that were compiled. The fastest is last."""
    return [name for name in _supported() if find_spec(f"runner_backends.cpu._{name}")]


class Library:
    """One build of the kernels. A launch is a kernel's address, and then the bytes of its struct of arguments."""

    def __init__(self, instructions: Instructions, threads: int) -> None:
        self.instructions = usable_instructions()[-1] if instructions == "auto" else instructions
        if self.instructions not in _supported():
            raise Refusal(f'this processor has no {instructions}; set instructions = "auto" under [plugins.cpu]')
        self.threads = threads
        self._library = _open(self.instructions)
        self.layout = Layout(*(ctypes.c_int64 * 3).in_dll(self._library, "packing"))
        self.mailbox_sizes: list[int] = list((ctypes.c_int64 * 3).in_dll(self._library, "mailbox_sizes"))
        self._addresses: dict[str, int] = {}

    def launch(self, kernel: str, *arguments: Any) -> None:
        """Runs a kernel now, or adds it to the graph that is being recorded."""
        if kernel not in self._addresses:
            self._addresses[kernel] = ctypes.cast(self._library[kernel], ctypes.c_void_p).value or 0
        with torch._C.DisableTorchFunction():
            encoded = b"".join(map(_encode, arguments))
            launch = _LAUNCH.pack(self._addresses[kernel], _LAUNCH.size + len(encoded)) + encoded
            if not record_launch(launch, arguments):
                self._run(launch, self.threads)

    def link(self, launches: Sequence[bytes]) -> Callable[[], None]:
        """One call into C that runs all these launches."""
        return partial(self._run, b"".join(launches), self.threads)

    def _run(self, launches: bytes, threads: int) -> None:
        if failure := self._library.run(launches, len(launches), threads):
            raise _error(failure)
