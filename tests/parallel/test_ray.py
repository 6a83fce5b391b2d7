"""An OpenAI server whose two ranks are on two Ray nodes, all on loopback."""

import os

import pytest
import ray
from ray.cluster_utils import Cluster

from support.checkpoints import tiny, with_tokenizer
from support.cluster import ENVIRONMENT, FLAGS, all_stats
from support.oracle import logits_of, prompts
from support.processes import BIN, KEY, Server
from support.ranks import apart, require_only_loopback

LAYOUT = "--tensor-parallel-size=2", "--decode-context-parallel-size=2", "--distributed-executor-backend=ray"


@pytest.mark.slow
@apart
def test_serving_on_two_nodes():
    require_only_loopback()
    model, [prompt] = with_tokenizer(tiny("deepseek_v3", seed=7)), prompts(40)
    os.environ.update(RAY_AUTH_TOKEN=KEY)
    del os.environ["CUDA_VISIBLE_DEVICES"]
    cluster = Cluster()  # `apart` ends its nodes
    for _ in range(2):
        cluster.add_node(num_cpus=0, num_gpus=1, object_store_memory=100 << 20, include_dashboard=False)
    with Server(
        BIN / "runner-core", "serve", model, *FLAGS, *LAYOUT, **ENVIRONMENT, RAY_ADDRESS=cluster.address
    ) as server:
        options = {"max_tokens": 8, "temperature": 0, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
        tokens = server.wait().client.completions.create(model="tiny", prompt=prompt, **options).choices[0].token_ids
        stats = all_stats(server)
        cluster.connect()
        [placement] = ray.util.placement_group_table().values()
    assert tokens == logits_of(model, prompt + tokens)[39:-1].argmax(-1).tolist()
    assert [("dcp" in own["plugins"], own["graph_replays"]) for own in stats] == [(True, 7)] * 2
    assert len(set(placement["bundles_to_node_id"].values())) == 2
