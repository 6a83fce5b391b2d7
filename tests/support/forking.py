"""Child processes that are forked from this one, and so need not spend 15 s on importing vLLM."""

import functools
import multiprocessing
import os
import sys
import time

from runner_core.cli import main
from support import garbage
from support.checkpoints import tiny
from support.engines import engine, load_class_here
from support.processes import Server, user_environment


@functools.cache
def _import_all():
    """vLLM imports much on first use, which every child would do again."""
    with engine(tiny("deepseek_v3")) as e:
        e.generate([[3]])


def fork(function, *arguments):
    """Starts `function(*arguments)` in a child that leads its own process group, and returns the child."""

    def child():
        garbage.freeze()  # collecting an earlier engine's process group would join threads that are gone
        os.setpgid(0, 0)
        # vLLM's processes spin while they wait for each other. That would take the cores from those that have work.
        os.sched_yield = lambda: time.sleep(0.001)
        os.environ["VLLM_CONFIGURE_LOGGING"] = "0"  # each process would spend 0.3 s on repeating the parent's set-up
        function(*arguments)

    _import_all()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


class _Command:
    """A forked `runner-core` command, with those methods of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, environment, log):
        self._process = fork(self._run, arguments, environment, log)
        self.pid = self._process.pid

    @staticmethod
    def _run(arguments, environment, log):
        for name in os.environ.keys() - user_environment():
            del os.environ[name]
        os.environ.update(environment)
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        sys.exit(main(arguments))

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


class ForkedServer(Server):
    """A `runner-core serve` or `runner-core proxy` that starts in seconds.

    It has this process's modules and plugins. Use `Server` to test imports, or a variable that is read at import.
    """

    def _start(self, command, environment):
        from vllm.entrypoints.cli import serve  # noqa: F401  imported once here, and not in each child

        load_class_here("LlamaForCausalLM")
        assert command[0].endswith("/runner-core")
        return _Command(command[1:], environment, self._log)
