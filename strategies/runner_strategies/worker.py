"""How a feature's `vllm_adapter` takes part in vLLM's calls to the worker."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor, nn

from runner_strategies.batch import Batch
from runner_strategies.lengths import Ints


class WorkerAccess(Protocol):
    """What the worker offers an extension."""

    def get_model(self) -> nn.Module:
        """The target, with its layers converted."""

    def weight_memory(self) -> list[Tensor]:
        """The models' matrices and parameters, as bytes. `replace_weights` writes all of it anew."""

    def cache_memory(self) -> list[Tensor]:
        """The KV cache, as bytes."""

    def replace_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Gives the models the weights of a whole checkpoint, in place. If it raises, nothing has changed.

        All ranks call it together.
        """

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the most memory that the tensors made in it held at one time."""


class WorkerExtension:
    """What `extend_worker` returns. A subclass overrides what it needs.

    A method with the name of a call that the worker would refuse, such as `add_lora` or `sleep`, answers that call.
    It runs on all ranks. If it raises on any, the caller gets that error, and the engine goes on.
    """

    def cache_ready(self, plan: Any) -> None:
        """The KV cache has been allocated. `plan` is vLLM's `KVCacheConfig`."""

    def before_step(self, scheduled: Any) -> None:
        """Sees vLLM's `SchedulerOutput`, which has each new request's own data, before any hook of that step fires."""

    def after_sampling(self, batch: Batch) -> Callable[[Any, Ints], None] | None:
        """The step has been sampled, and the next may begin before its output is read.

        The function that it returns is then given vLLM's `ModelRunnerOutput` to add to, and each request's number of
        rejected drafts. It may run on another thread.
        """
        return None

    def lacks_weights(self) -> bool:
        """Whether it has discarded the weights, so that the server must report that it is not ready."""
        return False

    def shutdown(self) -> None:
        """The engine is stopping."""
