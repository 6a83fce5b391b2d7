"""The `sleep` plugin. Memory is given back, but keeps its addresses, so that graphs need no new capture."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from attrs import frozen
from torch import Tensor

from runner_strategies import Backend, EngineTraits, Plugin, Refusal, hookimpl


@frozen
class SleepOptions:
    folder: Path | None = None  # where level 1 keeps the weights; None is vLLM's cache folder


class Sleep(Plugin):
    """Sleep mode: gives back the memory of the weights and the KV cache."""

    role = "feature"
    Options = SleepOptions
    vllm_adapter = "runner_plugins.training.sleep.vllm_adapter"

    def __init__(self, options: SleepOptions, engine: EngineTraits, backend: Backend) -> None:
        super().__init__(options, engine, backend)
        if not backend.can_release:
            raise Refusal(
                f"runner-core does not support sleep mode on the {backend.device.type} device, which needs an "
                "allocator that can unmap memory and keep its addresses; drop --enable-sleep-mode"
            )
        self.has_weights = True
        self.asleep: set[str] = set()  # vLLM's tags for the memory that has been given back
        self._file: IO[bytes] | None = None
        self._released_bytes = 0

    @classmethod
    def supports(cls, feature: str) -> bool:
        return feature == "sleep_mode"

    def save(self, weights: Sequence[Tensor], folder: Path) -> None:
        """The file has no name, so nothing is left of it if the process ends."""
        if self.has_weights:
            folder.mkdir(parents=True, exist_ok=True)
            file = TemporaryFile(dir=folder)  # noqa: SIM115
            for tensor in weights:
                file.write(tensor.cpu().numpy().data)
            file.flush()
            self._file = file

    def release(self, memory: Sequence[Tensor]) -> None:
        for tensor in memory:
            self.backend.release(tensor)
            self._released_bytes += tensor.nbytes

    def restore(self, weights: Sequence[Tensor]) -> None:
        if self._file is None:
            return
        self._file.seek(0)
        for tensor in weights:
            on_host = tensor.cpu()
            self._file.readinto(on_host.numpy().data)  # type: ignore[attr-defined]
            tensor.copy_(on_host)
        self.weights_replaced()

    def forget_saved(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    @hookimpl
    def weights_replaced(self) -> None:
        self.forget_saved()
        self.has_weights = True

    @hookimpl
    def request_added(self, request_id: str) -> None:
        if not self.has_weights:
            self.fail_request(request_id, "sleep at level 2 has discarded the weights; reload or send them first")

    @hookimpl
    def begin_pass(self) -> None:
        if self.asleep:
            raise Refusal(
                "this replica is asleep, but another needs its experts; put all to sleep and wake all together"
            )

    def stats(self) -> dict[str, int]:
        return {"released_bytes": self._released_bytes}
