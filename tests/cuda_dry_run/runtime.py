"""Stand-ins for CUDA's driver and runtime, NVML, and Triton's compiler."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from math import prod
from types import SimpleNamespace

import torch

from cuda_dry_run.ledger import LEDGER
from runner_backends.accelerator.backend import _second_stream
from support.streams import OrderedStream

GPUS, NAME, CAPABILITY, MEMORY = 8, "NVIDIA H100 80GB HBM3", (9, 0), 80 << 30
PROPERTIES = SimpleNamespace(
    name=NAME, major=9, minor=0, total_memory=MEMORY, multi_processor_count=132, is_integrated=False
)


class Stream(OrderedStream):
    cuda_stream = 0

    def __init__(self, *_, **__):
        super().__init__()

    def wait_event(self, event):
        pass

    def synchronize(self):
        LEDGER.wait("host read", "a wait for the stream")


class Event:
    def __init__(self, *_, **__):
        self._step = None

    def record(self, stream=None):
        self._step = LEDGER.step

    def query(self):
        return self._step != LEDGER.step

    def elapsed_time(self, end):
        return 1.0

    def synchronize(self):
        """A step may wait for an earlier step's result, because the GPU then still has work."""
        if self._step == LEDGER.step:
            LEDGER.wait("host read", "a wait for this step's own event")


class CUDAGraph:
    def __init__(self):
        self.nodes = Counter()

    def replay(self):
        LEDGER.launch("graph")
        LEDGER.replayed += self.nodes


@contextmanager
def graph(native, pool, stream, capture_error_mode):
    LEDGER.captured = native.nodes
    try:
        yield
        for second in SECOND_STREAMS:
            second.require_joined()
    finally:
        LEDGER.captured = None


MAIN_STREAM, SECOND_STREAMS = Stream(), set()


def stream(second):
    """Only the stream for shared experts is held to the rules. Others are used at start-up, or by vLLM."""
    if second is not _second_stream(torch.cuda):
        return nullcontext()
    SECOND_STREAMS.add(second)
    LEDGER.launch("fork")
    return second.beside(MAIN_STREAM)


def _returning(value):
    return lambda *_, **__: value


def _replace_driver():
    """vLLM's libraries link to the driver. An empty one lets them load, as long as no function of it is looked up."""
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        subprocess.run(["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull, "-o", library.name], check=True)
        ctypes.CDLL(library.name)
    sys.setdlopenflags(os.RTLD_LAZY)


def _replace_runtime():
    def synchronize(device=None):
        LEDGER.wait("host read", "a wait for the device")

    constants = {
        **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "manual_seed_all", "set_device_index"]),
        **dict.fromkeys(["reset_peak_memory_stats", "set_stream", "empty_host_cache"]),
        **dict.fromkeys(["current_device", "current_device_index", "graph_pool_handle"], 0),
        **dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated"], 0),
        **dict.fromkeys(["is_available", "is_initialized", "can_device_access_peer"], True),
        **dict.fromkeys(["mem_get_info", "get_memory_info"], (MEMORY // 2, MEMORY)),
        "device_index": nullcontext(),
        "device_count": GPUS,
        "get_device_name": NAME,
        "get_device_capability": CAPABILITY,
        "get_device_properties": PROPERTIES,
        "current_stream": MAIN_STREAM,
    }
    replacements = {name: _returning(value) for name, value in constants.items()}
    replacements |= {each.__name__: each for each in (Stream, Event, CUDAGraph, graph, stream, synchronize)}
    replacements["is_current_stream_capturing"] = lambda: LEDGER.captured is not None
    for module in (torch.cuda, torch.accelerator):
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    torch.Event = Event
    torch._C._construct_storage_from_data_pointer = lambda _, __, size: torch.UntypedStorage(size, device="meta")


def _replace_nvml():
    from vllm.third_party import pynvml

    constants = {
        **dict.fromkeys(["nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByIndex"]),
        "nvmlDeviceGetCount": GPUS,
        "nvmlDeviceGetName": NAME,
        "nvmlDeviceGetCudaComputeCapability": CAPABILITY,
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=MEMORY),
        "nvmlDeviceGetP2PStatus": pynvml.NVML_P2P_STATUS_OK,
        "nvmlSystemGetConfComputeState": SimpleNamespace(ccFeature=0),
    }
    vars(pynvml).update({name: _returning(value) for name, value in constants.items()})


class _CompiledKernel:
    function = packed_metadata = None

    def __init__(self, name):
        self._name = name

    def launch_metadata(self, *_):
        pass

    def run(self, *arguments):
        """The grid comes first."""
        if any(isinstance(argument, torch.Tensor) and argument.is_cpu for argument in arguments):
            raise ValueError(f"{self._name} cannot read a tensor on the host")
        if prod(arguments[:3]):
            LEDGER.launch(f"triton.{self._name}")


def _replace_triton_compiler():
    """Triton itself still decides when a launch needs a new variant."""
    import triton
    from triton.backends.compiler import GPUTarget

    def compile_kernel(source, target, options):
        LEDGER.compile(source.name, repr((source.signature, source.constants, source.attrs, options["num_warps"])))
        return _CompiledKernel(source.name)

    def time_a_tuning(tuner, *arguments, config, **keywords):
        LEDGER.wait("host read", f"the tuning of {tuner.base_fn.__name__}")
        return [1.0] * 3

    triton.compiler.compile = compile_kernel
    triton.runtime.Autotuner._bench = time_a_tuning
    triton.backends.backends["nvidia"].driver.is_active = _returning(True)
    driver = SimpleNamespace(get_current_device=_returning(0), get_current_stream=_returning(0))
    driver.get_current_target = _returning(GPUTarget("cuda", 90, 32))
    triton.runtime.driver.set_active(driver)


def install():
    _replace_driver()
    _replace_triton_compiler()
    _replace_runtime()
    _replace_nvml()
