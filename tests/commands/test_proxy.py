"""Prefill and decode servers behind the proxy: real processes, NIXL over loopback, and the openai client.

The prefill server, asked directly, is the single engine to compare with.
"""

import json
import os
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from runner_core.handback import RESUME
from support import parity
from support.checkpoints import tiny, with_tokenizer
from support.cluster import ENVIRONMENT, FLAGS, cluster, eventually, fetch, metric, stats
from support.drafters import mtp
from support.forking import ForkedServer
from support.hybrid_drafters import HYBRID_PAIRS
from support.hybrids import tiny_hybrid
from support.marks import slow
from support.oracle import logits_of, prompts
from support.processes import BIN, Server, run

KINDS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 1.0, "seed": 3, "frequency_penalty": 0.7, "presence_penalty": 0.4},
    {"temperature": 1.5, "seed": 5, "stop": ["ab", "zz~", "ca"], "extra_body": {"min_tokens": 40}},
    {"temperature": 1.0, "seed": 7, "extra_body": {"structured_outputs": {"regex": "[a-z]{30}[0-9]{25}[A-Z]{5}"}}},
]


def ask(server, index, max_tokens=70):
    """One of many kinds of request: a completion or a chat, streamed or not. Returns what a client would keep."""
    options = {"model": "tiny", "max_tokens": max_tokens, **KINDS[index % 4]}
    chat, streamed = index // 4 % 2, index // 8 % 2
    if chat:
        options |= {"logprobs": True, "top_logprobs": 2} if "logprobs" in options else {}
        options["messages"] = [{"role": "user", "content": f"request {index}"}]
    else:
        options["prompt"] = prompts(20 + index % 23, seed=index)[0]
    api = server.client.chat.completions if chat else server.client.completions
    chunks = (
        list(api.create(**options, stream=True, stream_options={"include_usage": True}))
        if streamed
        else [api.create(**options)]
    )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = [(choice.delta if streamed else choice.message).content if chat else choice.text for choice in choices]
    reported = [choice.logprobs for choice in choices if choice.logprobs]
    logprobs = [
        x for part in reported for x in ([entry.logprob for entry in part.content] if chat else part.token_logprobs)
    ]
    assert len({chunk.id for chunk in chunks}) == 1
    return {
        "text": "".join(text or "" for text in texts),
        "ending": [choice.finish_reason for choice in choices if choice.finish_reason],
        "usage": (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens),
        "logprobs": logprobs,
    }


def ask_many(server, indices, clients=16):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda index: ask(server, index), indices))


def assert_same(answers, expected):
    for answer, other in zip(answers, expected, strict=True):
        assert answer == {**other, "logprobs": pytest.approx(other["logprobs"], abs=1e-3)}


def assert_nothing_is_held(c):
    for server in (c.prefill, *(server for server in c.decode if server.process.poll() is None)):
        eventually(lambda server=server: metric(server, "kv_cache_usage_perc") == 0)
        eventually(lambda server=server: stats(server)["running_requests"] == 0)
        assert stats(server)["plugin_stats"].get("pd_recompute", {"waiting": 0})["waiting"] == 0


def assert_transferred_into_graphs(c):
    for server in c.decode:
        assert stats(server)["eager_steps"] == stats(server)["draft_eager_steps"] == {}
        assert stats(server)["plugin_stats"]["pd_recompute"]["recomputed"] > 1


class TestTwoSmallDecoders:
    @pytest.fixture(scope="class")
    @classmethod
    def c(cls):
        model, few_blocks = with_tokenizer(tiny("llama")), ("--num-gpu-blocks-override", "24")
        with cluster(model, *parity.FLAGS, decoders=2, decode_flags=few_blocks, kind=ForkedServer) as c:
            yield c

    def test_the_pairs_have_met_before_the_first_user_and_all_listen_on_loopback(self, c):
        assert [stats(server)["plugin_stats"]["pd_recompute"]["recomputed"] for server in c.decode] == [1, 1]
        assert {address for server in (c.proxy, c.prefill, *c.decode) for address in server.listens_on()} == {
            "127.0.0.1"
        }

    def test_greedy_output_is_transformers(self, c):
        prompt = prompts(40)[0]
        options = {"temperature": 0, "max_tokens": 9, "extra_body": {"return_token_ids": True}}
        tokens = c.proxy.client.completions.create(model="tiny", prompt=prompt, **options).choices[0].token_ids
        assert tokens == logits_of(tiny("llama"), prompt + tokens)[39:-1].argmax(-1).tolist()

    @pytest.mark.slow
    def test_200_requests_through_too_little_kv(self, c):
        assert_same(ask_many(c.proxy, range(200)), ask_many(c.prefill, range(200)))
        assert min(stats(server)["preemptions"] for server in c.decode) > 10
        assert_transferred_into_graphs(c)
        assert_nothing_is_held(c)

    @pytest.mark.parametrize(
        "options", [{"n": 2, "prompt": ["one", "two"]}, {"prompt": "one", "echo": True, "logprobs": 1}]
    )
    def test_several_choices_and_prompt_logprobs(self, c, options):
        ours, theirs = (
            s.client.completions.create(model="tiny", seed=3, max_tokens=9, **options) for s in (c.proxy, c.prefill)
        )
        assert [(choice.index, choice.text) for choice in ours.choices] == [(x.index, x.text) for x in theirs.choices]
        assert ours.usage.total_tokens == theirs.usage.total_tokens

    @pytest.mark.parametrize("name", parity.REQUESTS)
    def test_status_headers_and_body_are_a_plain_servers(self, c, name):
        ours, theirs = (parity.observe(server, *parity.REQUESTS[name]) for server in (c.proxy, c.prefill))
        assert ours == parity.roughly(theirs)
        assert (ours["status"] >= 400) == name.startswith("bad"), ours

    def test_whole_answers_are_parsed_whole_even_after_hand_backs(self, c):
        names = ["tag in text", "call", "call cut off", "long logprobs", "streamed call"]
        expected = {name: parity.observe(c.prefill, *parity.REQUESTS[name]) for name in names}
        before = sum(stats(server)["preemptions"] for server in c.decode)
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda name: parity.observe(c.proxy, *parity.REQUESTS[name]), names * 5))
        assert answers == [parity.roughly(expected[name]) for name in names * 5]
        assert sum(stats(server)["preemptions"] for server in c.decode) > before
        text, call, cut_off = (answer["body"]["choices"][0]["message"] for answer in answers[:3])
        assert text["content"] == parity.TAG_IN_TEXT
        assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}
        assert parity.CALL.startswith(cut_off["content"])

    def test_a_clients_transfer_and_resume_parameters_are_ignored(self, c):
        extra = {"kv_transfer_params": {"do_remote_prefill": True}, "vllm_xargs": {RESUME: [5, 5, 5]}}
        options = {"model": "tiny", "prompt": "hello", "temperature": 0}
        ours = c.proxy.client.completions.create(**options, extra_body=extra)
        assert ours.choices[0].text == c.prefill.client.completions.create(**options).choices[0].text

    def test_authorisation_is_passed_on(self, c):
        assert [model.id for model in c.proxy.client.models.list()] == ["tiny"]
        with pytest.raises(openai.AuthenticationError):
            c.proxy.client.with_options(api_key="wrong").completions.create(model="tiny", prompt="hello")

    @pytest.mark.parametrize(
        ("body", "status", "message"),
        [
            (b"{", 400, "not valid JSON"),
            ([], 400, "JSON object"),
            ({"prompt": "a", "n": 999}, 400, "between 1 and 128"),
            ({"prompt": "a", "n": "two"}, 400, "valid integer"),
            ({"prompt": "a" * 300, "stream": True}, 400, "maximum context length"),
            ({"prompt": "a", "allowed_token_ids": [9], "bad_words": ["\x06"]}, 400, "forbid every token"),
            ({"prompt": "a", "model": "other"}, 404, "does not exist"),
            ({"prompt": "a" * (1 << 20)}, 413, "size"),
        ],
        ids=["syntax", "list", "many", "type", "long", "impossible", "model", "large"],
    )
    def test_bad_requests(self, c, body, status, message):
        with pytest.raises(urllib.error.HTTPError) as caught:
            fetch(f"{c.proxy.url}/v1/completions", body)
        assert caught.value.code == status
        assert message in json.load(caught.value)["error"]["message"]

    def test_a_client_that_leaves_is_cancelled_upstream(self, c):
        before = sum(stats(server)["steps"] for server in c.decode)
        options = {"model": "tiny", "prompt": "hello", "max_tokens": 250, "extra_body": {"ignore_eos": True}}
        with c.proxy.client.completions.create(**options, stream=True) as stream:
            next(iter(stream))
        assert_nothing_is_held(c)
        assert sum(stats(server)["steps"] for server in c.decode) - before < 240

    def test_a_decode_server_dies_mid_stream_and_then_the_last_one(self, c):
        victim, steps = c.decode[0], stats(c.decode[0])["steps"]
        with ThreadPoolExecutor(1) as background:
            answers = background.submit(ask_many, c.proxy, range(32))
            eventually(lambda: (now := stats(victim))["steps"] > steps + 20 and now["running_requests"])
            victim.kill()
            assert_same(answers.result(), ask_many(c.prefill, range(32)))
        assert_nothing_is_held(c)
        c.decode[1].kill()
        with pytest.raises(openai.InternalServerError, match="gave up after 5 attempts; a decode server failed"):
            ask(c.proxy, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "mtp-deepseek_v3", "mtp-deepseek_v32"])
def test_latent_models_equal_a_single_engine(name):
    flags = ()
    if name.startswith("mtp"):
        flags = "--speculative-config", '{"method": "mtp"}'
    model = with_tokenizer(mtp(name.removeprefix("mtp-")).target if flags else tiny(name))
    with cluster(model, *flags, decode_flags=("--num-gpu-blocks-override", "30")) as c:
        assert_same(ask_many(c.proxy, range(16)), ask_many(c.prefill, range(16)))
        assert stats(c.decode[0])["preemptions"] > 0
        assert not flags or stats(c.decode[0])["accepted"] > 0
        assert_transferred_into_graphs(c)
        assert_nothing_is_held(c)


@pytest.mark.parametrize(
    ("name", "caching"),
    [
        ("mtp-qwen3_5", True),
        slow("mtp-qwen3_5", False),
        slow("mtp-nemotron_h", True),
        slow("kimi_linear", True),
        slow("granite4", False),
    ],
)
def test_recurrent_states_are_transferred_and_take_the_last_token_once(name, caching):
    flags = ["--enable-prefix-caching" if caching else "--no-enable-prefix-caching"]
    if has_drafts := name in HYBRID_PAIRS:
        flags += "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}'
    target = HYBRID_PAIRS[name]().target if has_drafts else tiny_hybrid(name)
    with cluster(with_tokenizer(target), *flags, kind=ForkedServer) as c:
        for prompt in [*prompts(2, 40, 65, 129, 150), prompts(2, 40, 65, 129, 150)[-1]]:
            options = {"temperature": 0, "max_tokens": 9, "logprobs": 0, "extra_body": {"return_token_ids": True}}
            [answer] = c.proxy.client.completions.create(model="tiny", prompt=prompt, **options).choices
            logprobs = logits_of(tiny_hybrid(name.removeprefix("mtp-")), prompt + answer.token_ids).log_softmax(-1)
            assert answer.logprobs.token_logprobs == pytest.approx(logprobs[len(prompt) - 1 : -1].amax(-1), abs=1e-3)
        assert_same(ask_many(c.proxy, range(8)), ask_many(c.prefill, range(8)))
        assert_transferred_into_graphs(c)
        assert stats(c.decode[0])["plugin_stats"]["pd_recompute"]["recomputed"] > 12
        assert_nothing_is_held(c)


@pytest.mark.slow
def test_one_command_starts_a_pair_and_stops_it():
    with Server(BIN / "runner-core", "proxy", with_tokenizer(tiny("llama")), *FLAGS, **ENVIRONMENT) as proxy:
        assert ask(proxy.wait(), 1)["usage"][1] > 0
        family = proxy.family()
        proxy.process.terminate()
        assert psutil.wait_procs(family, timeout=60)[1] == []


@pytest.mark.slow
def test_mooncake(request):
    """Mooncake listens on every interface, so this runs itself again where there is only loopback."""
    if "ONLY_LOOPBACK" not in os.environ:
        pytest.importorskip("mooncake.engine", exc_type=ImportError)
        again = 'ip link set lo up && exec "$0" -m pytest -q -m slow "$1"'
        result = run(
            "unshare",
            "--net",
            "--map-root-user",
            "sh",
            "-c",
            again,
            sys.executable,
            request.node.nodeid,
            ONLY_LOOPBACK="1",
        )
        assert result.returncode == 0, result.stdout[-8000:] + result.stderr
        return
    assert [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]
    with cluster(
        with_tokenizer(tiny("deepseek_v3")), decode_flags=("--num-gpu-blocks-override", "24"), mooncake=True
    ) as c:
        assert_same(ask_many(c.proxy, range(16)), ask_many(c.prefill, range(16)))
        assert stats(c.decode[0])["preemptions"] > 0
        assert_transferred_into_graphs(c)
        assert_nothing_is_held(c)
