"""Builds the CPU kernels: plain shared libraries, once for each instruction set. All else is in pyproject.toml."""

import platform
from copy import copy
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
    """Builds the instruction sets side by side."""

    def initialize_options(self):
        super().initialize_options()
        self.parallel = True
        self.force = True  # setuptools would not notice a change of FLAGS

    def build_extension(self, extension):
        # The instruction sets' object files have the same names, so each set gets a folder of its own.
        builder = copy(self)
        builder.build_temp = str(Path(self.build_temp, extension.name))
        extension.extra_compile_args.append("-fopenmp")
        extension.extra_link_args.append("-fopenmp")
        try:
            build_ext.build_extension(builder, extension)
        except CCompilerError:
            self.warn("building the CPU kernels without OpenMP: they will use one thread")
            extension.extra_compile_args.pop()
            extension.extra_link_args.pop()
            build_ext.build_extension(builder, extension)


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
