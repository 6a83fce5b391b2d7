"""Stand-ins for DeepEP's buffer and FlashInfer's communication, over gloo. vLLM's own classes run above them.

They follow those libraries' documentation. Rows that a library leaves unwritten hold NaN.
"""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import all2all_utils

from runner_core.bridge.ranks.communicator import ReplayableCommunicator
from runner_graph import all_gather, recording, reduce_scatter
from runner_strategies import Group

NO_EVENT = SimpleNamespace(event=None)
SENT = []  # the name of each dispatch that ran or was recorded


class _Ranks:
    def __init__(self, group, **_):
        self.group = Group(group.rank(), group.size(), group)
        self.world_size = group.size()

    def gathered(self, *tensors):
        return [all_gather(tensor, self.group).flatten(0, 1) for tensor in tensors]

    def own_ids(self, ids, experts):
        """Each id's index on this rank, or -1."""
        local = ids - self.group.rank * (count := experts // self.group.size)
        return torch.where((ids >= 0) & (local >= 0) & (local < count), local, -1)

    def summed(self, rows):
        return reduce_scatter(rows.float().unflatten(0, (self.group.size, -1)), self.group)


class Buffer(_Ranks):
    capture = get_dispatch_config = get_combine_config = destroy = staticmethod(lambda *_: None)
    get_low_latency_rdma_size_hint = staticmethod(lambda **_: 1)

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        return None, None, num_experts, None, NO_EVENT

    def dispatch(self, x, topk_idx, topk_weights, num_tokens_per_expert, **_):
        """The result's size depends on the ids, so a capture stops here."""
        assert (x.dtype, topk_idx.dtype, topk_weights.dtype) == (torch.bfloat16, torch.int64, torch.float32)
        SENT.append("high throughput")
        rows, ids, weights = self.gathered(x, topk_idx, topk_weights)
        is_here = ((ids := self.own_ids(ids, num_tokens_per_expert)) >= 0).any(1)
        counts = [int((ids == expert).sum()) for expert in range(num_tokens_per_expert // self.group.size)]
        return rows[is_here], ids[is_here], weights[is_here], counts, is_here, NO_EVENT

    def combine(self, x, handle, **_):
        everyones = x.new_zeros(len(handle), x.shape[1])
        everyones[handle] = x
        return self.summed(everyones).to(x.dtype), None, NO_EVENT

    def low_latency_dispatch(self, x, topk_idx, most_tokens, num_experts, use_fp8, **_):
        assert (x.dtype, topk_idx.dtype, use_fp8, len(x) <= most_tokens) == (torch.bfloat16, torch.int64, False, True)
        SENT.append("low latency")
        rows, ids = self.gathered(x, topk_idx)
        experts = torch.arange(num_experts // self.group.size, device=x.device)
        is_chosen = (self.own_ids(ids, num_experts) == experts[:, None, None]).any(2)  # [experts, tokens]
        order = (~is_chosen).int().argsort(dim=1, stable=True)
        packed = x.new_full((len(experts), most_tokens * self.group.size, x.shape[1]), torch.nan)
        packed[:, : len(rows)] = torch.where(is_chosen.gather(1, order)[..., None], rows[order], torch.nan)
        return packed, is_chosen.sum(1).int(), (order.argsort(dim=1), num_experts), None, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out, **_):
        (places, num_experts), (ids, weights) = handle, self.gathered(topk_idx, topk_weights)
        experts = (ids := self.own_ids(ids, num_experts)).clamp(min=0)
        terms = x[experts, places.T.gather(1, experts)] * weights[..., None]
        out.copy_(self.summed(torch.where(ids[..., None] >= 0, terms, 0).sum(1)))
        return out, None, None


class OneSided(_Ranks, all2all.FlashInferNVLinkOneSidedManager):
    """It is both vLLM's manager, which needs NVLink to start, and the communication that that makes."""

    def initialize(self, max_num_tokens, top_k, num_experts, **_):
        self.limits = max_num_tokens, top_k, num_experts

    def get_communication(self):
        return self

    def dispatch(self, x, ids, weights, hidden_states_scale, runtime_max_tokens_per_rank):
        most_tokens, top_k, experts = self.limits
        assert (ids.dtype, ids.shape[1], hidden_states_scale) == (torch.int32, top_k, None)
        assert len(x) == runtime_max_tokens_per_rank <= most_tokens
        SENT.append("one-sided")
        rows, ids, weights = self.gathered(x, ids, weights)
        self.is_here = (self.own_ids(ids, experts) >= 0).any(1, keepdim=True)
        rows, ids = torch.where(self.is_here, rows, torch.nan), torch.where(self.is_here, ids, -1)
        return SimpleNamespace(hidden_states=rows, hidden_states_scale=None, topk_ids=ids, topk_weights=weights)

    def combine(self, results, output):
        output.copy_(self.summed(torch.where(vars(self).pop("is_here"), results, 0)))

    def destroy(self):
        pass


def install_libraries():
    """It changes the process for good."""
    sys.modules["deep_ep"] = SimpleNamespace(Buffer=Buffer, Config=object, EventOverlap=object)
    all2all.has_deep_ep = lambda: True
    for module, name in (("deepep_ht", "DeepEPHTPrepareAndFinalize"), ("deepep_ll", "DeepEPLLPrepareAndFinalize")):
        found = import_module(f"vllm.model_executor.layers.fused_moe.prepare_finalize.{module}")
        setattr(all2all_utils, name, getattr(found, name))
    all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = found.DEEPEP_QUANT_BLOCK_SHAPE


def install():
    """For engines on the host, whose communicator then has a manager as vLLM's has on CUDA."""
    install_libraries()
    import_module("vllm.utils.flashinfer").has_flashinfer_nvlink_one_sided = lambda: True
    all2all_utils.flashinfer_one_sided_dispatch_layout = lambda *_, **__: mock.Mock()
    torch.cuda.is_current_stream_capturing = lambda: recording() is not None
    managers = {
        "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
        "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
        "flashinfer_nvlink_one_sided": OneSided,
    }
    start = ReplayableCommunicator.__init__

    def with_manager(communicator, *arguments, **keywords):
        start(communicator, *arguments, **keywords)
        if communicator.use_all2all and communicator.all2all_backend in managers:
            communicator.all2all_manager = managers[communicator.all2all_backend](communicator.cpu_group)

    ReplayableCommunicator.__init__ = with_manager
