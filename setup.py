"""Builds the CPU kernels: plain shared libraries, once for each instruction set. All else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

KERNELS = Path("backends/runner_backends/cpu/kernels")
FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
FLAGS += ["-falign-loops=64"]  # or the products' speed moves by 5% with where their loops happen to fall
INSTRUCTIONS = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTIONS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
    INSTRUCTIONS["avx512"] = [*INSTRUCTIONS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    INSTRUCTIONS["avx512_bf16"] = [*INSTRUCTIONS["avx512"], "-mavx512bf16"]


class BuildKernels(build_ext):
    def build_extension(self, extension):
        self.force = True  # the instruction sets share their object files' names
        extension.extra_compile_args.append("-fopenmp")
        extension.extra_link_args.append("-fopenmp")
        try:
            super().build_extension(extension)
        except CCompilerError:
            self.warn("building the CPU kernels without OpenMP: they will use one thread")
            extension.extra_compile_args.pop()
            extension.extra_link_args.pop()
            super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"runner_backends.cpu._{name}",
            sources=sorted(map(str, KERNELS.glob("*.c"))),
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler the package runs on its reference backend, and says so
        )
        for name, flags in INSTRUCTIONS.items()
    ],
)
