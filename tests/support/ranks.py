"""Engines of several ranks. Each rank is a real process, forked so that it need not import vLLM again."""

import asyncio
import ctypes
import fcntl
import functools
import multiprocessing
import os
import signal
import socket
import struct
import traceback
from contextlib import contextmanager, suppress

import pytest
from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from support.engines import Engine, arguments_for, engine, greedy
from support.forking import fork

NEW_NETWORK, NEW_USER = 0x40000000, 0x10000000
SET_INTERFACE_FLAGS, UP = 0x8914, 0x1
ONLY_LOOPBACK = "TEST_HAS_ONLY_LOOPBACK"
HANG_SECONDS = 400  # a busy host can halve the speed


def _leave_the_network():
    if ctypes.CDLL(None).unshare(NEW_NETWORK if os.geteuid() == 0 else NEW_NETWORK | NEW_USER) == 0:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
        os.environ[ONLY_LOOPBACK] = "1"


def require_only_loopback():
    """For torch's store and Ray, which listen on every interface."""
    if ONLY_LOOPBACK not in os.environ:
        pytest.skip("needs a network namespace")


def apart(test):
    """Runs a test in a process group of its own, and without a network where that is allowed. A hang fails the test."""

    def child(pipe, arguments):
        try:
            _leave_the_network()
            result = test(**arguments)
        except pytest.skip.Exception as reason:
            pipe.send((pytest.skip, str(reason)))
        except BaseException:
            pipe.send((pytest.fail, traceback.format_exc()))
        else:
            pipe.send((None, result))

    @functools.wraps(test)
    def parent(**arguments):
        reader, writer = multiprocessing.Pipe(duplex=False)
        process = fork(child, writer, arguments)
        writer.close()
        try:
            assert reader.poll(HANG_SECONDS), f"no result after {HANG_SECONDS} s"
            outcome, result = reader.recv()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        return outcome(result) if outcome else result

    return parent


def layout(tp=1, pp=1, dp=1, pcp=1, dcp=1, ep=False, interleave=None):
    return {
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": pp,
        "data_parallel_size": dp,
        "prefill_context_parallel_size": pcp,
        "decode_context_parallel_size": dcp,
        "enable_expert_parallel": ep,
        "cp_kv_cache_interleave_size": interleave,
    }


class Replicas(Engine):
    """A data-parallel deployment behind vLLM's own front end and coordinator."""

    def __init__(self, arguments):
        self._loop = asyncio.new_event_loop()
        self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments, disable_log_stats=True))
        self._count = 0

    def on_ranks(self, function, *arguments):
        asking = self.llm.engine_core.call_utility_all_async("collective_rpc", function, None, arguments, None)
        return [answer for replica in self._loop.run_until_complete(asking) for answer in replica]

    def _reset_prefix_cache(self):
        return self._loop.run_until_complete(self.llm.reset_prefix_cache())

    def sleep_and_wake(self, level):
        self._loop.run_until_complete(self.llm.sleep(level))
        self._loop.run_until_complete(self.llm.wake_up())

    def generate(self, prompts, params=None, replicas=(0, 1), lora_request=None):
        """Prompts go to `replicas` in turn."""
        each = params if isinstance(params, list) else [params or greedy()] * len(prompts)

        async def answer(index):
            self._count += 1
            prompt = {"prompt_token_ids": prompts[index]} if isinstance(prompts[index], list) else prompts[index]
            where = {"data_parallel_rank": replicas[index % len(replicas)]}
            where["lora_request"] = lora_request and lora_request[index]
            stream = self.llm.generate(prompt, each[index], str(self._count), **where)
            return [output async for output in stream][-1]

        async def answers():
            return await asyncio.gather(*map(answer, range(len(prompts))))

        return self._loop.run_until_complete(answers())


@contextmanager
def spread(model, profile=None, sizes=None, **overrides):
    """An engine of any layout. Use it inside `apart`."""
    overrides |= layout(**(sizes or {}))
    if overrides["data_parallel_size"] == 1:
        with engine(model, profile, **overrides) as running:
            yield running
        return
    require_only_loopback()
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to send our own functions to the ranks
    running = Replicas(arguments_for(model, profile, **overrides))
    try:
        running.poison()
        yield running
    finally:
        running.llm.shutdown()
