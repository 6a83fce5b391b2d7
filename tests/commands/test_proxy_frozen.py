"""Two real prefill and two real decode servers behind the proxy, of which one at a time is frozen."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import tiny, with_tokenizer
from support.cluster import ENVIRONMENT, cluster, eventually, fetch, metric
from support.processes import BIN, Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def servers():
    model = with_tokenizer(tiny("llama"))
    with cluster(model) as one, cluster(model) as two:
        roles = {"prefill": [one.prefill, two.prefill], "decode": [*one.decode, *two.decode]}
        flags = [f"--{role}={server.url}" for role, members in roles.items() for server in members]
        with Server(BIN / "runner-core", "proxy", *flags, **ENVIRONMENT) as proxy:
            yield {**roles, "proxy": proxy.wait()}


def complete(server, index):
    options = {"model": "tiny", "prompt": f"request {index}", "max_tokens": 100, "temperature": 1.0, "seed": index}
    answer = server.client.completions.create(**options, stream=bool(index % 2), timeout=60)
    return "".join(chunk.choices[0].text for chunk in (answer if index % 2 else [answer]))


@pytest.mark.parametrize("part", ["all", "front end", "engine"])
@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_every_request_is_answered_while_a_server_is_frozen_and_it_serves_again_after(servers, role, part):
    proxy, victim = servers["proxy"], servers[role][0]

    def served():
        return metric(victim, "request_success_total")

    with ThreadPoolExecutor(8) as pool:
        expected = list(pool.map(lambda index: complete(servers["prefill"][1], index), range(48)))
        before = served()
        answers = pool.map(lambda index: complete(proxy, index), range(48))
        eventually(lambda: served() > before)
        with victim.frozen(part):
            assert fetch(f"{proxy.url}/health") == ""
            assert json.loads(fetch(f"{proxy.url}/v1/models"))["data"][0]["id"] == "tiny"
            assert list(answers) == expected
    for _ in range(2):  # the first may be a request from before the freeze
        before = served()
        eventually(lambda before=before: complete(proxy, 1) == expected[1] and served() > before)
