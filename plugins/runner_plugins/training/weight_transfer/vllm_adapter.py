"""vLLM's calls for weight transfer. The pieces of an update wait on the host, and take effect together at its end."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer import WeightTransferEngineFactory

from runner_strategies import Plugin, Refusal, WorkerAccess, WorkerExtension

# vLLM's other engines write straight into its layers' parameters, which we have packed.
SENDING_WHOLE_TENSORS = "nccl", "ipc", "inproc"
NOT_UPDATING = "no weight update is under way, or it has failed; call start_weight_update"


class Inbox(nn.Module):
    """What a transfer engine gets in place of the model."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[str, Tensor] = {}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """A sender may reuse its buffer for the next tensor."""
        arrived = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights}
        self.tensors |= arrived
        return set(arrived)


class Calls(WorkerExtension):
    def __init__(self, plugin: Plugin, worker: WorkerAccess, config: Any) -> None:
        self._worker, self._config, self._inbox, settings = worker, config, Inbox(), config.weight_transfer_config
        if settings is None:
            raise Refusal("the weight_transfer plugin needs --weight-transfer-config")
        engine_class = WeightTransferEngineFactory._resolve_engine(settings.backend)
        if engine_class.__module__.startswith("vllm.") and settings.backend not in SENDING_WHOLE_TENSORS:
            choices = ", ".join(SENDING_WHOLE_TENSORS)
            raise Refusal(
                f"the weight transfer '{settings.backend}' cannot reach packed weights; choose from {choices}"
            )
        self._engine = engine_class(settings, config, plugin.backend.device, self._inbox)
        self._ranks, self._is_updating = plugin.ranks, False

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._engine.init_transfer_engine(self._engine.parse_init_info(init_info))

    def start_weight_update(self) -> None:
        """It drops what an earlier update has left, as when a trainer has died in the middle of one."""
        self._end_update()
        with set_current_vllm_config(self._config):
            self._engine.start_weight_update()
        self._is_updating = True

    def update_weights(self, update_info: dict[str, Any] | list[dict[str, Any]]) -> None:
        if not self._is_updating:
            raise Refusal(NOT_UPDATING)
        parallel = self._config.parallel_config
        if isinstance(update_info, list):  # one for each worker
            update_info = update_info[parallel.data_parallel_index * parallel.world_size + parallel.rank]
        try:
            self._engine.receive_weights(self._engine.parse_update_info(update_info))
        except Exception:
            self._end_update()
            raise

    def finish_weight_update(self) -> None:
        if problem := self._ranks.first_problem(None if self._is_updating else NOT_UPDATING):
            self._end_update()
            raise Refusal(problem)
        tensors = self._inbox.tensors
        self._end_update()
        self._worker.replace_weights(tensors.items())

    def _end_update(self) -> None:
        if self._is_updating:
            self._is_updating = False
            with set_current_vllm_config(self._config):
                self._engine.finish_weight_update()
        self._inbox.tensors = {}

    def shutdown_weight_transfer_engine(self) -> None:
        self._end_update()
        self._engine.shutdown()

    def shutdown(self) -> None:
        self._engine.shutdown()


def extend_worker(plugin: Plugin, worker: WorkerAccess, config: Any, **_: Any) -> WorkerExtension:
    return Calls(plugin, worker, config)
