"""Dividing one machine's cores and memory among the ranks that run on it."""

import os
import socket

import psutil
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, available_cpu_count

from runner_core.bridge.config.given_flags import noted
from runner_core.bridge.config.layout import LOCAL_REPLICAS
from runner_core.bridge.ranks.groups import world
from runner_core.selection import Selection


def share_machine(config: VllmConfig, selection: Selection) -> None:
    """Divides the cores among the ranks on this machine, unless the user has said how many each gets."""
    hosts, parallel = world().gather_objects(socket.gethostname()), config.parallel_config
    ranks = hosts.count(socket.gethostname())
    if parallel.data_parallel_size == 1:
        ranks *= noted(config, LOCAL_REPLICAS, 1)  # A dense model's replicas are not in our process group.
    chosen = "OMP_NUM_THREADS" in os.environ and not (os.environ.get(OMP_NUM_THREADS_SET_BY_VLLM) or parallel.use_ray)
    if (ranks > 1 or len(hosts) > 1) and not chosen:
        cores = min(available_cpu_count(), psutil.cpu_count(logical=False) or available_cpu_count())
        torch.set_num_threads(max(cores // ranks, 1))
    selection.backend.share_machine(ranks)
