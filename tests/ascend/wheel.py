"""The torch-npu wheel, read as an archive. Installed without CANN, it would break `import torch`."""

import subprocess
import sys
import types
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

VERSION = "2.14.0"
FOLDER = Path(sys.prefix) / "downloads"
SHAPE_RULES = "torch_npu/op_plugin/meta/_meta_registrations.py"
OWN_TYPES = {"int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293}
OWN_TYPES |= {"float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297}
KEPT = []  # torch drops a library's definitions with the object


@cache
def contents():
    """The schemas in the binary, and the source of the shape rules."""
    FOLDER.mkdir(exist_ok=True)
    with FileLock(FOLDER / "lock"):
        if not list(FOLDER.glob(f"torch_npu-{VERSION}-*.whl")):
            command = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", FOLDER
            subprocess.run([*command, f"torch-npu=={VERSION}"], check=True)
    schemas = {}
    with zipfile.ZipFile(next(FOLDER.glob(f"torch_npu-{VERSION}-*.whl"))) as archive:
        for text in (text for text in archive.read("torch_npu/lib/libtorch_npu.so").split(b"\0") if b") -> " in text):
            with suppress(RuntimeError, UnicodeDecodeError):
                schema = torch._C.parse_schema(text.decode())
                schemas[schema.name, schema.overload_name] = text.decode()
        return list(schemas.values()), archive.read(SHAPE_RULES)


class _AnyCode:
    def __getattr__(self, name):
        return name


def define_operators(torch_npu):
    schemas, shape_rules = contents()
    KEPT.append(library := torch.library.Library("npu", "DEF"))
    for schema in schemas:
        library.define(schema)
    vars(torch_npu).update(OWN_TYPES)
    sys.modules.update({"torch_npu": torch_npu, "torch_npu.npu": torch_npu.npu})
    for name, members in {
        "torch_npu.utils": {},
        "torch_npu.utils._error_code": {"ErrCode": _AnyCode(), "ops_error": str},
        "torch_npu.npu.utils": {
            "get_cann_version": lambda *_, **__: "9.1.0",
            "_is_gte_cann_version": lambda *_, **__: True,
        },
        "torch_npu.npu._backends": {"get_soc_version": lambda: torch_npu.npu.get_soc_version.__wrapped__()},
    }.items():
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(members)
        setattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], module)
    KEPT.append(scope := {"__name__": "shape_rules"})
    exec(compile(shape_rules, SHAPE_RULES, "exec"), scope)
