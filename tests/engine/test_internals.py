"""Pins each patch and private name that docs/internals.md lists. A failure here means that a library has changed."""

import asyncio
import inspect
import logging
import os
import pickle
import re
import socket
import time
import weakref
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from fastapi import FastAPI
from torch import nn
from torch.autograd import profiler
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm import SamplingParams, _custom_ops
from vllm.config import ParallelConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, nixl_utils
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.entrypoints.launchers.launcher import serve_http
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import activation, quantization, rotary_embedding
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.models import transformers as transformers_backend
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.core_client import BackgroundResources
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.request import Request, RequestStatus

from fixture_connectors import LayerByLayer
from pages import private_names
from runner_core.bridge.config.layout import config_for_layers
from runner_core.bridge.scheduler.choice import USERS_OWN
from runner_core.bridge.scheduler.failing import request_error
from runner_core.bridge.server import ServerGuard, guard
from runner_core.bridge.step.connector import _sleeping_nixl_thread
from runner_core.proxy.local import OVER_LOOPBACK
from runner_core.sampling.failures import Failure
from support.checkpoints import tiny, with_tokenizer
from support.engines import engine, greedy
from support.oracle import reference_model
from support.ranks import apart
from support.transfers import connector

aten = torch.ops.aten
TASKS = Path("/proc/self/task")


def test_the_page_lists_every_private_name_and_no_other():
    sources, rows = private_names.sources(), list(private_names.rows())
    used = private_names.scan(sources)
    listed = {
        (path, name) for names, places, _ in rows for path in sources if path.endswith(tuple(places)) for name in names
    }
    assert sorted(used - listed) == [], "use a public name, or add a row to docs/internals.md"
    for names, places, _ in rows:
        assert all(any(path.endswith(place) for path in sources) for place in places), places
        assert names <= {name for path, name in used if path.endswith(tuple(places))}, "no longer used there"


def test_the_page_names_tests_that_exist():
    texts = "".join(path.read_text() for path in (private_names.ROOT / "tests").rglob("test_*.py"))
    assert {test for *_, tests in private_names.rows() for test in tests} <= set(re.findall(r"def (test_\w+)", texts))


def test_the_scan_finds_each_kind_of_use():
    source = """
import torch._a
from vllm._b import _c as c
class Ours(Theirs):
    _d = 1
    def _e(self, other):
        self._own = other._own
        return self._f, other._g, getattr(other, "_h"), {"_i": 1}, super()._j(), self._j
    def _j(self): ...
"""
    assert {name for _, name in private_names.scan({"file": source})} == {f"_{letter}" for letter in "abcdefghij"}


def test_the_newest_engines_connector_is_vllms_global_one(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr(kv_transfer_state, "_KV_CONNECTOR_AGENT", "an earlier engine's")
    monkeypatch.setattr(LayerByLayer, "on_kv_cache_ready", lambda self: told.append(self))
    with engine(tiny("llama"), "eager", kv_transfer_config=connector(tmp_path, "kv_both")):
        assert told == [kv_transfer_state.get_kv_transfer_group()]
    assert not kv_transfer_state.has_kv_transfer_group()


def test_vllm_gives_no_message_when_a_grammar_refuses_a_token(monkeypatch):
    """Our scheduler knows this error by its lack of a message, and adds one."""
    with engine(with_tokenizer(tiny("llama")), "eager", skip_tokenizer_init=False) as running:
        manager = running.llm.llm_engine.engine_core.engine_core.structured_output_manager
        monkeypatch.setattr(manager, "accept_tokens", lambda request, tokens: False)
        params = greedy(structured_outputs=StructuredOutputsParams(regex="a+"), ignore_eos=False)
        answer = running.generate([[5, 6]], params)[0].outputs[0]
    assert answer.finish_reason == "error"
    assert "its grammar refused a token" in answer.stop_reason


@pytest.fixture(scope="module")
def e():
    with engine(tiny("llama"), "eager", async_scheduling=False) as running:
        yield running


@pytest.fixture
def config(e):
    with set_current_vllm_config(e.llm.llm_engine.vllm_config):
        yield e.llm.llm_engine.vllm_config


@pytest.fixture
def core(e):
    return e.llm.llm_engine.engine_core.engine_core


def test_a_multimodal_model_names_its_towers():
    assert (SupportsMultiModal._tower_model_names, SupportsMultiModal._has_oov_mm_tokens) == ((), False)


def test_sleep_pauses_before_it_asks_the_worker(core):
    with pytest.raises(ValueError, match="sleep mode"):
        inspect.unwrap(EngineCore.sleep)(core, 1)
    is_paused = core.is_scheduler_paused()
    core.resume_scheduler()
    assert is_paused


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_dead_engines_server_ends_quietly_unless_guarded(is_guarded):
    app = FastAPI()
    app.state.engine_client = Mock(errored=True, engine_core=Mock(resources=BackgroundResources(ctx=None)))
    if is_guarded:
        app.add_middleware(ServerGuard)

    async def serve(listener):
        serving = asyncio.create_task(serve_http(app, listener, port=listener.getsockname()[1], log_config=None))
        while not (serving.done() or (hasattr(app.state, "server") and app.state.server.started)):
            await asyncio.sleep(0.01)
        app.state.server.should_exit = True  # vLLM's watchdog does this, but only after some seconds.
        await (await serving)

    ending = pytest.raises(EngineDeadError) if is_guarded else nullcontext()
    with socket.create_server(("127.0.0.1", 0)) as listener, ending:
        asyncio.run(asyncio.wait_for(serve(listener), 30))


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_failed_request_is_counted_as_corrupted_only_by_our_wrapper(e, core, is_guarded, monkeypatch):
    monkeypatch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    processor, stats = OutputProcessor(None, collect_stats=True), IterationStats()
    monkeypatch.setattr(e.llm.llm_engine, "output_processor", processor)
    if is_guarded:
        guard._count_failed_as_corrupted(processor)
    e.add("failing", [5, 6])
    (request_id,) = processor.request_states
    core.abort_requests([request_id])
    error = request_error(Failure("NaN", by_options=False))
    failed = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR, error=error, num_nans_in_logits=3)
    processor.process_outputs([failed], 1.0, stats)
    assert stats.num_corrupted_reqs == is_guarded


def test_mooncake_asks_for_an_accelerator():
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import MooncakeConnectorWorker

    # Its constructor needs Mooncake's own package, so this reads it instead.
    assert "torch.accelerator.current_device_index()" in inspect.getsource(MooncakeConnectorWorker.__init__)


def test_a_group_calls_the_communicator_that_it_is_given(e):
    group, x = copy(get_tp_group()), torch.ones(2)
    group.world_size, group.use_custom_op_call, group.device_communicator = 2, False, Mock()
    for collective in ("all_reduce", "all_gather", "reduce_scatter"):
        assert getattr(group, collective)(x) is getattr(group.device_communicator, collective).return_value


def test_a_single_cpu_rank_uses_the_fake_backend(e):
    assert {dist.get_backend(group) for group in (get_tp_group().device_group, get_tp_group().cpu_group)} == {"fake"}


def test_the_scheduler_config_carries_an_attribute_and_warns_by_name(config, monkeypatch):
    settings, warnings = copy(config.scheduler_config), Mock(level=0)
    setattr(settings, USERS_OWN, dict)
    assert getattr(pickle.loads(pickle.dumps(settings)), USERS_OWN) is dict

    logger = logging.getLogger("vllm.config.scheduler")
    monkeypatch.setattr(logger, "handlers", [warnings])
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: True)
    settings.scheduler_cls = "collections.OrderedDict"
    settings.get_scheduler_cls()
    assert warnings.handle.call_args.args[0].args == (settings.scheduler_cls,)


def test_a_property_decides_on_sequence_parallel_experts(config):
    assert isinstance(ParallelConfig.use_sequence_parallel_moe, property)
    two_ranks = SimpleNamespace(parallel_config=copy(config.parallel_config))
    two_ranks.parallel_config.tensor_parallel_size = 2
    assert config_for_layers(two_ranks, "data_parallel").parallel_config.use_sequence_parallel_moe
    assert not two_ranks.parallel_config.use_sequence_parallel_moe


def test_a_registration_is_one_entry_in_a_table(monkeypatch):
    formats, layer = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG, MultiHeadLatentAttentionWrapper
    monkeypatch.setitem(formats, "fp8", None)  # so that the test's end restores the entry
    ours = quantization.register_quantization_config("fp8")(type("Ours", (CompressedTensorsConfig,), {}))
    assert quantization.get_quantization_config("fp8") is formats.pop("fp8") is ours
    assert quantization.get_quantization_config("fp8") is not ours
    formats["fp8"] = None

    layer.register_oot(ours := type("Ours", (layer,), {}))
    assert type(layer.__new__(layer)) is op_registry_oot.pop(layer.__name__) is ours
    assert type(layer.__new__(layer)) is layer


def test_an_attention_layer_calls_its_impl(e, config, monkeypatch):
    layer = next(module for module in e.worker.get_model().modules() if isinstance(module, Attention))
    monkeypatch.setattr(layer.impl, "forward", lambda _, query, *__, output, **___: output.copy_(query + 1))
    query, key = (torch.zeros(3, heads * layer.head_size) for heads in (layer.num_heads, layer.num_kv_heads))
    with set_forward_context(None, config):
        assert torch.equal(layer(query, key, key), query + 1)


def test_a_layer_calls_its_quant_method(e, monkeypatch):
    model, x = e.worker.get_model().model, torch.zeros(3, dtype=torch.long)
    for layer, method in ((model.embed_tokens, "embedding"), (model.layers[0].self_attn.qkv_proj, "apply")):
        monkeypatch.setattr(layer, "quant_method", Mock(**{f"{method}.return_value": (result := torch.ones(3, 2))}))
        assert tree_leaves(layer(x))[0] is result


def test_the_scheduler_lets_a_subclass_stop_a_request(e, core, monkeypatch):
    def stop(request, new_token_ids, is_stale=False):
        request.status = RequestStatus.FINISHED_ERROR
        return [], True

    monkeypatch.setattr(core.scheduler, "_update_request_with_output", stop)
    e.add("stopped", [5, 6], greedy(logprobs=None))
    answer = e.step(2)[0].outputs[0]
    assert (answer.finish_reason, list(answer.token_ids), core.scheduler.requests) == ("error", [], {})


def test_clearing_a_requests_output_leaves_its_tokens():
    request = Request("moved", [1, 2], greedy(), None)
    request.append_output_token_ids([3])
    request._output_token_ids.clear()
    assert (list(request.all_token_ids), request.num_tokens, request.num_output_tokens) == ([1, 2, 3], 3, 0)


def test_trimming_no_drafts_decides_whether_reasoning_has_ended(core, monkeypatch):
    """The call is public, but the handback scheduler makes it only for this side effect."""
    manager = core.structured_output_manager
    monkeypatch.setattr(manager, "reasoner_cls", lambda **_: SimpleNamespace(is_reasoning_end=lambda prompt: False))
    monkeypatch.setattr(manager, "tokenizer", None, raising=False)
    request = Request("moved", [1, 2], greedy(structured_outputs=StructuredOutputsParams(regex="a")), None)
    assert request.structured_output_request.reasoning_ended is None
    manager.trim_spec_tokens(request, [])
    assert request.structured_output_request.reasoning_ended is False


def test_sampling_params_carry_token_ids():
    params = SamplingParams(bad_words=["word"], stop_token_ids=[3])
    params.update_from_generation_config({}, 2)
    params.update_from_tokenizer(Mock(encode=lambda **_: [7, 8], max_token_id=9))
    assert (params._bad_words_token_ids, params._all_stop_token_ids) == ([[7, 8]], {2, 3})


def test_rope_layers_are_cached_in_one_table(config):
    first = rotary_embedding.get_rope(8, max_position=16)
    assert rotary_embedding.get_rope(8, max_position=16) is first
    rotary_embedding._ROPE_DICT.clear()
    assert rotary_embedding.get_rope(8, max_position=16) is not first


def test_a_platform_says_that_it_is_out_of_tree():
    assert current_platform.is_out_of_tree()


@pytest.mark.parametrize("asked", ["auto", "flashinfer_nvlink_one_sided"])
def test_vllm_notes_that_it_chose_the_all_to_all_backend(asked, monkeypatch):
    monkeypatch.setattr("vllm.config.parallel._resolve_all2all_backend", lambda _: "flashinfer_nvlink_one_sided")
    assert ParallelConfig(all2all_backend=asked)._all2all_backend_auto_one_sided == (asked == "auto")


def test_vllm_names_its_class_for_transformers_code(config):
    name = config.model_config._get_transformers_backend_cls()
    assert getattr(transformers_backend, name) is transformers_backend.TransformersForCausalLM


def test_the_shared_experts_wrapper_holds_the_mlp():
    others = dict.fromkeys(list(inspect.signature(SharedExperts).parameters)[1:], Mock())
    assert SharedExperts(mlp := nn.Identity(), **others)._layer is mlp


def test_vllms_cuda_kernels_take_our_arguments():
    """They run only on a GPU, so this checks their parameters' order, and that vLLM's own layers call them too."""
    for name, parameters in {
        "rms_norm": ["out", "input", "weight", "epsilon"],
        "fused_add_rms_norm": ["input", "residual", "weight", "epsilon"],
        "scaled_int8_quant": ["input"],
        "scaled_fp8_quant": ["input"],
        "cutlass_scaled_mm": ["a", "b", "scale_a", "scale_b", "out_dtype"],
    }.items():
        assert list(inspect.signature(getattr(_custom_ops, name)).parameters)[: len(parameters)] == parameters
    assert "use_per_token_if_dynamic" in inspect.signature(_custom_ops.scaled_fp8_quant).parameters
    called = set(re.findall(r"torch\.ops\._C\.(\w+)", inspect.getsource(activation)))
    assert called >= {"silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"}


class SeesOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.overloadpacket)
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_operations_unless_it_is_disabled():
    x = torch.ones(2)
    with SeesOperations() as mode:
        x.neg()
        with _disable_current_modes():
            x.abs()
    assert mode.seen == [aten.neg]


def test_a_function_mode_can_be_disabled():
    class Intercepts(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "intercepted"

    x = torch.ones(1)
    with Intercepts():
        outside = x.tolist()
        with torch._C.DisableTorchFunction():
            inside = x.tolist()
    assert (outside, inside) == ("intercepted", [1.0])


def test_an_operator_describes_and_decomposes_itself():
    x = torch.ones(2, 3).T
    with SeesOperations() as mode:
        aten.reshape.default._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, [6])
    assert mode.seen == [aten.clone, aten._unsafe_view]
    assert not aten._unsafe_view.default.is_view
    assert aten._unsafe_view(x.T, [6]).data_ptr() == x.data_ptr()
    assert any(each.name == "device" and each.kwarg_only for each in aten.ones.default._schema.arguments)


def test_pytree_finds_nested_tensors():
    nested = [torch.ones(2), 5], {"out": (torch.ones(3),)}
    assert tree_map_only(torch.Tensor, len, nested) == ([2, 5], {"out": (3,)})
    assert [type(leaf) for leaf in tree_leaves(nested)] == [torch.Tensor, int, torch.Tensor]


def test_the_inner_inference_mode_is_the_public_one():
    with torch._C._InferenceMode(True):
        assert torch.ones(1).is_inference()
    assert not torch.is_inference_mode_enabled()


def test_the_profiler_sets_a_flag():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert profiler._is_profiler_enabled
    assert not profiler._is_profiler_enabled


def test_a_storage_has_an_identity_without_an_address():
    x, y = (torch.empty(4, device="meta") for _ in range(2))
    assert x.untyped_storage()._cdata == x[1:].untyped_storage()._cdata != y.untyped_storage()._cdata


def test_a_storage_can_borrow_memory():
    x = torch.zeros(4)
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, x.nbytes)
    x.new_empty(0).set_(storage, 0, x.shape, x.stride()).fill_(1)
    assert x.tolist() == [1] * 4
    owner = weakref.ref(x.untyped_storage())
    del x
    assert owner() is None


def test_a_module_keeps_children_and_buffers_in_tables():
    module = nn.Module()
    module.first = module.second = nn.Identity()
    module.register_buffer("bias", torch.ones(1))
    module._modules["second"] = replacement = nn.ReLU()
    assert (list(module._modules), module.second, list(module._buffers)) == (["first", "second"], replacement, ["bias"])


def test_transformers_names_its_attention_and_its_gate():
    model = reference_model(tiny("deepseek_v3"))
    assert model.config._attn_implementation == "eager"
    gate, up = (gate_up := torch.randn(2, 8)).chunk(2, dim=-1)
    assert torch.allclose(model.model.layers[-1].mlp.experts._apply_gate(gate_up), nn.functional.silu(gate) * up)


@apart
def test_nixls_thread_sleeps_only_with_our_timeout():
    """A thread that spins is always runnable, however busy the machine is."""
    os.environ.update(OVER_LOOPBACK)

    def runnable_threads():
        time.sleep(0.2)
        samples = [time.sleep(0.007) or path.read_text() for _ in range(20) for path in TASKS.glob("*/stat")]
        return sum(sample.rpartition(") ")[2].startswith("R") for sample in samples) / 20 - 1  # less this one

    with _sleeping_nixl_thread():
        agents = [nixl_utils.NixlWrapper("ours")]
    assert runnable_threads() < 0.5
    agents.append(nixl_utils.NixlWrapper("theirs"))
    assert runnable_threads() > 0.5
