"""Compiles the kernels as real models would launch them, and prints each one's name and shared memory."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from runner_backends.cuda import kernels, launches

SM_90 = GPUTarget("cuda", 90, 32)


class Compiler:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **keywords):
        """Specialises the arguments as a launch would, which needs no driver."""
        kernel, backend = self.kernel, make_backend(SM_90)
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **keywords)
        options, *source = kernel._pack_args(backend, keywords, *bound)
        compiled = triton.compile(ASTSource(kernel, *source), SM_90, vars(options))
        assert compiled.asm["cubin"]
        print(self.kernel.__name__, compiled.metadata.shared)


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def attend(tokens, requests, heads, kv_heads, key_size, value_size, *, sparse=False, share=False, window=0, cap=0.0):
    pages = tensor(2, kv_heads, 64, key_size if key_size > value_size else 2 * key_size)
    values = pages[..., :value_size] if key_size > value_size else pages[..., key_size:]
    launches.attend(
        *(tensor(tokens, heads, value_size), tensor(tokens, heads, dtype=torch.float32)),
        *(tensor(tokens, heads, key_size), pages[..., :key_size], values, tensor(requests, 512, dtype=torch.int32)),
        *(tensor(count, dtype=torch.int64) for count in (requests + 1, requests)),
        tensor(tokens, dtype=torch.int64) if share else None,
        tensor(tokens, 2048, dtype=torch.int32) if sparse else None,
        *(0.1, window, cap, True),
    )


if __name__ == "__main__":
    for name in ("attend", "join_splits", "write_cache", "rotate", "rank_keys"):
        setattr(kernels, name, Compiler(getattr(kernels, name)))
    attend(1, 1, 32, 8, 128, 128)
    attend(512, 2, 32, 8, 128, 128, window=1024, cap=50.0)
    attend(8, 4, 128, 1, 576, 512, share=True)
    attend(8, 4, 128, 1, 576, 512, sparse=True)
    numbers = torch.arange(9)
    launches.write_cache(tensor(2, 8, 64, 128), tensor(8, 8, 128), numbers)
    launches.rotate(tensor(8, 128, 64), numbers, tensor(100, 64), True)
    operands = tensor(8, 64, 128), tensor(8, 64), tensor(2, 1, 64, 128), tensor(8, 64, dtype=torch.int32)
    launches.select_tokens(tensor(8, 2048, dtype=torch.int32), None, *operands, numbers, numbers[:8], None)
