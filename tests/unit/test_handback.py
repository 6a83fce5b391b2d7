"""The parts of disaggregation that need no server."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import MooncakeConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import NixlConnectorMetadata
from vllm.v1.core.sched.output import SchedulerOutput

from runner_core.bridge.step.connector import receiving_requests
from runner_core.hooks import Hooks
from runner_core.proxy.errors import RequestError
from runner_core.proxy.transcript import Transcript
from runner_plugins.classify.pd_recompute import PDRecompute
from runner_strategies import Batch


def test_connector_metadata_may_be_nested_missing_or_none():
    nixl, mooncake, output = NixlConnectorMetadata(), MooncakeConnectorMetadata(), SchedulerOutput.make_empty()
    assert receiving_requests(output) == set()
    nixl.reqs_to_recv["a"] = mooncake.reqs_to_recv["an engine"]["b"] = object()
    inner = MultiKVConnectorMetadata((None, object(), mooncake))
    output.kv_connector_metadata = MultiKVConnectorMetadata((nixl, inner))
    assert receiving_requests(output) == {"a", "b"}


def decodes(hooks, position=9, length=1):
    """Whether request "a", whose prompt has ten tokens, counts as decoding."""
    numbers = {"rows": 0, "query_lens": length, "draft_lens": 0, "prefill_lens": 10, "offsets": 0}
    arrays = {name: np.array([value]) for name, value in {**numbers, "positions_bound": position}.items()}
    return hooks.decoding(Batch(request_ids=["a"], anchors=torch.zeros(1), exact=True, **arrays))[0]


@pytest.mark.parametrize("between", [None, "request_finished", "request_preempted", "a partial load"])
def test_only_the_step_after_a_whole_transfer_is_decode(between):
    hooks = Hooks({"pd_recompute": PDRecompute(None, None, None)})
    assert not decodes(hooks)  # the last chunk of an ordinary prefill
    hooks.request_receiving("a")
    if between == "a partial load":
        assert not decodes(hooks, position=4, length=5)
    elif between:
        getattr(hooks, between)("a", 0)
    assert decodes(hooks) == (between is None)
    assert not decodes(hooks)


def chunk(start, end, attempt):
    """Tokens 0 to 9 are text, and 10 to 19 the arguments of a tool call, whose id is new in every attempt."""
    delta = {"content": "0123456789"[start:end], **({"role": "assistant"} if start == 0 else {})}
    if end > 10:
        opening = {"id": f"call-{attempt}", "type": "function"} if start <= 10 else {}
        function = {"arguments": "abcdefghij"[max(start - 10, 0) : end - 10], **({"name": "f"} if opening else {})}
        delta["tool_calls"] = [{"index": 0, **opening, "function": function}]
    return {"delta": delta, "token_ids": list(range(start, end)), "logprobs": {"content": list(range(start, end))}}


@given(st.lists(st.sets(st.integers(1, 19)), max_size=4), st.sets(st.integers(1, 19)))
def test_a_stream_that_starts_over_is_passed_on_once(broken_off, last):
    transcript, sent = Transcript(), []
    for attempt, cuts in enumerate([*broken_off, last | {20}]):
        transcript.restart()
        sent += [transcript.add(chunk(*span, attempt)) for span in zip([0, *sorted(cuts)], sorted(cuts), strict=False)]
    calls = [call for choice in sent for call in choice["delta"].get("tool_calls", ())]
    assert "".join(choice["delta"]["content"] for choice in sent) == "0123456789"
    assert "".join(call["function"]["arguments"] for call in calls) == "abcdefghij"
    assert sum("id" in call for call in calls) == sum("role" in choice["delta"] for choice in sent) == 1
    assert transcript.merged["delta"]["tool_calls"][0]["function"] == {"name": "f", "arguments": "abcdefghij"}
    assert transcript.merged["logprobs"]["content"] == transcript.tokens == list(range(20))


def test_a_server_that_starts_afresh_is_an_error_and_not_a_spliced_answer():
    transcript = Transcript()
    transcript.add({"text": "a", "token_ids": [1]})
    transcript.restart()
    with pytest.raises(RequestError, match="did not resume"):
        transcript.add({"text": "b", "token_ids": [2]})
