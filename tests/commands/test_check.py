"""The hardware check, as someone with a device runs it. tests/accelerators runs it on the emulated ones."""

import re
import sys

import pytest

from runner_core.conformance.faults import describe
from support.processes import SITE, run, runner_core

WITHOUT_VLLM = "import sys; sys.modules['vllm'] = None; from runner_core.cli import main; sys.exit(main(sys.argv[1:]))"


def test_a_crash_and_a_wrong_result_are_reported_and_hide_no_later_check():
    result = runner_core("check", "--backend", "faulty_device", "--report", "operations", PYTHONPATH=str(SITE))
    failures = [line for line in result.stdout.splitlines() if line.startswith("- ")]
    assert result.returncode == 1
    assert "| device | a faulty one |" in result.stdout
    assert len(failures) == 2
    assert failures[0].endswith("expanded attention, merged, in float32: FAILED: the process was ended by SIGKILL")
    assert re.search(r"peaks of logits .* FAILED: off by .* from FaultyDevice.wrong_peaks$", failures[1])
    assert result.stderr.splitlines()[-1] == "operations: verifying drafts, in float32: passed"
    assert result.stdout.splitlines()[-1].startswith("faulty_device: FAILED: 2 of ")


def test_without_vllm_it_skips_the_model_and_does_the_rest():
    stages = "collectives", "model", "speeds"
    result = run(sys.executable, "-c", WITHOUT_VLLM, "check", "--backend", "cpu", "--report", *stages)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "cpu: passed"), result.stdout
    assert "| collectives | 4 | 0 | 0 |" in result.stdout
    assert "- model: all: skipped: vLLM is not installed" in result.stdout
    assert re.search(r"\| GQA decode \|.* GB/s \| \d+% \| AttentionKernels.paged_attention \|", result.stdout)


@pytest.mark.slow
def test_every_stage_passes_on_the_cpu():
    result = runner_core("check", "--backend", "cpu", "--report")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "cpu: passed"), result.stdout
    assert "| model | 4 | 0 | 0 |" in result.stdout


@pytest.mark.parametrize(("backend", "needs"), [("cuda", "a GPU"), ("npu", "the npu extra and CANN")])
def test_without_the_device_it_says_what_is_missing(backend, needs):
    result = runner_core("check", "--backend", backend)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"the {backend} backend needs {needs}" in result.stderr


def test_an_error_is_reported_with_its_first_cause():
    def compile_nested(depth):
        if not depth:
            raise AttributeError("no such field")
        try:
            compile_nested(depth - 1)
        except Exception as error:
            raise SyntaxError(f"in function {depth}") from error

    with pytest.raises(SyntaxError) as caught:
        compile_nested(2)
    assert describe(caught.value).startswith("SyntaxError: in function 2, from AttributeError: no such field (")
