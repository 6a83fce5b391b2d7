"""The cpu backend. Each kernel here makes its outputs and launches C, whose structs fix the order of arguments."""

from contextlib import AbstractContextManager
from functools import partial

import torch
from attrs import field, frozen, validators
from torch import Tensor

from runner_backends.cpu import shared_memory
from runner_backends.cpu.attention import AttentionKernels
from runner_backends.cpu.dispatch import DispatchKernels
from runner_backends.cpu.library import Instructions, Library
from runner_backends.cpu.plain_torch import OPERATORS, launch_natively
from runner_backends.cpu.products import ProductKernels
from runner_backends.cpu.recurrence import RecurrentKernels
from runner_graph import HostGraphPool, run_natively
from runner_strategies import (
    Activation,
    AnyWeight,
    Backend,
    Choice,
    EngineTraits,
    GraphPool,
    Group,
    Norm,
    Packing,
    Refusal,
    Rotary,
    Transport,
    Weight,
    kernel,
)


@frozen
class CpuOptions:
    """The table `[plugins.cpu]`."""

    threads: int = field(default=0, validator=[validators.ge(0), validators.le(1024)])
    """How many threads run the kernels. 0 takes as many as torch uses."""
    instructions: Instructions = "auto"
    """Which build of the kernels runs. `auto` takes the fastest that the processor supports."""
    shared_memory: bool = True
    """Whether ranks on one machine exchange tensors through shared memory. If not, they use gloo."""


class CpuBackend(ProductKernels, AttentionKernels, RecurrentKernels, DispatchKernels):
    """C kernels on packed weights, with graphs that replay in one native call."""

    Options = CpuOptions
    default_packing: Packing = "always"
    cheap_padding = True
    shares_host_memory = True

    def __init__(self, options: CpuOptions) -> None:
        super().__init__(options)
        self.library = Library(options.instructions, options.threads or torch.get_num_threads())
        self.batch_invariant = False

    @classmethod
    def supports(cls, feature: str) -> bool:
        """Its kernels can give a token the same bits in any batch."""
        return feature == "batch_invariance"

    def check_engine(self, engine: EngineTraits) -> None:
        """Also notes whether the kernels must give the same bits in any batch."""
        super().check_engine(engine)
        self.batch_invariant = engine.batch_invariant

    def share_machine(self, ranks: int) -> None:
        """By now torch has this rank's share of the threads, so the kernels take the same number."""
        super().share_machine(ranks)
        self.library.threads = self.options.threads or torch.get_num_threads()

    def connect(self, group: Group, timeout_seconds: float) -> Transport | None:
        """Shared memory, if all the group's ranks are on this machine."""
        transport = shared_memory.connect(self.library, group, timeout_seconds) if self.options.shared_memory else None
        if transport is None and self.batch_invariant and group.size > 2:  # gloo's order depends on a tensor's size
            raise Refusal("VLLM_BATCH_INVARIANT needs shared memory, on one machine, for a sum over more than 2 ranks")
        return transport

    def pack(self, weight: Weight) -> AnyWeight:
        """torch multiplies a weight that stays unpacked, and its sums depend on the batch."""
        if (packed := super().pack(weight)) is weight and self.batch_invariant:
            raise Refusal("VLLM_BATCH_INVARIANT needs a kernel for every weight, and this format's weights have none")
        return packed

    def graph_pool(self) -> GraphPool:
        """A pool whose graphs replay consecutive launches in one call into C."""
        return HostGraphPool(self.library.link, partial(launch_natively, self.library))

    def as_in_graphs(self) -> AbstractContextManager[None]:
        """Plain torch runs with the kernels that a graph records for it."""
        return run_natively(partial(launch_natively, self.library), OPERATORS)

    @kernel(Backend.cast, when=lambda x, dtype: x.dim() > 0 and {x.dtype, dtype} <= set(Backend.dtypes))
    def _cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        out = self.empty(*x.shape, dtype=dtype)
        self.library.launch("cast", out[None].flatten(0, -2), x[None].flatten(0, -2))
        return out

    def _launch_norm(self, x: Tensor, summed: Tensor | None, residual: Tensor | None, norm: Norm) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        rows = [t if t is None or t.dim() == 3 else t.reshape(-1, 1, t.shape[-1]) for t in (out, summed, x, residual)]
        self.library.launch("normalize", *rows, norm.gain, norm.bias, float(norm.eps), norm.centred)
        return out

    @kernel(Backend.normalize)
    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return self._launch_norm(x, None, None, norm)

    @kernel(Backend.add_normalize)
    def _add_normalize(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        summed = self.empty(*x.shape, dtype=x.dtype)
        return self._launch_norm(x, summed, residual, norm), summed

    @kernel(Backend.activate, honours=["relu2"])
    def _activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        out = self.empty(*x.shape[:-1], x.shape[-1] // (1 + gated), dtype=x.dtype)
        self.library.launch("activate", out.flatten(0, -2), x.flatten(0, -2), activation)
        return out

    @kernel(Backend.apply_gate)
    def _apply_gate(self, x: Tensor, gate: Tensor, sigmoid: bool) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        self.library.launch("apply_gate", out, x, gate, sigmoid)
        return out

    @kernel(Backend.add)
    def _add(self, x: Tensor, other: Tensor) -> Tensor:
        out = self.empty(*x.shape, dtype=x.dtype)
        self.library.launch("add_rows", out, x, other)
        return out

    @kernel(Backend.rotate)
    def _rotate(self, x: Tensor, positions: Tensor, rotary: Rotary) -> None:
        self.library.launch("rotate", x, positions, rotary.table, rotary.interleaved)

    @kernel(Backend.rotate_pair)
    def _rotate_pair(self, query: Tensor, key: Tensor, positions: Tensor, rotary: Rotary) -> None:
        for x in (query, key):
            self.rotate(x, positions, rotary)

    @kernel(Backend.peaks)
    def _peaks(self, logits: Tensor, out: Tensor) -> None:
        self.library.launch("find_peaks", out, logits)

    @kernel(Backend.score_logits)
    def _score_logits(self, logits: Tensor, ids: Tensor, values: Tensor, ranks: Tensor, normalize: bool) -> None:
        self.library.launch("score_logits", values, ranks, logits, ids, normalize)

    @kernel(Backend.truncate)
    def _truncate(self, logits: Tensor, choice: Choice) -> None:
        self.library.launch("truncate_logits", logits, choice.temperature, choice.top_k, choice.top_p, choice.min_p)

    @kernel(Backend.pick)
    def _pick(self, logits: Tensor, choice: Choice | None = None) -> Tensor:
        out = self.empty(logits.shape[0], dtype=torch.int64)
        noise = (None, None, None) if choice is None else (choice.temperature, choice.seeds, choice.positions)
        self.library.launch("pick_tokens", out, logits, *noise)
        return out
