"""`python -m cuda_dry_run FILE NAME...` writes the reports with these names to a file, as JSON."""

import faulthandler
import json
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(
    CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    # These two all-reduces map the other ranks' memory as they start.
    VLLM_ALLREDUCE_USE_SYMM_MEM="0",
    VLLM_ALLREDUCE_USE_FLASHINFER="0",
)

from cuda_dry_run import runtime

runtime.install()  # vLLM looks for its platform as it is imported

from cuda_dry_run import ranks, tensors  # noqa: E402
from cuda_dry_run.reports import REPORTS, serve_family  # noqa: E402


def report(name):
    ranks.install()
    tensors.install()
    try:
        return REPORTS[name]() if name in REPORTS else serve_family(name.removeprefix("family:"))
    except Exception:  # which may hold something that cannot be pickled
        raise RuntimeError(traceback.format_exc()) from None


def in_a_child(name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), faulthandler.enable) as pool:
        return pool.submit(report, name).result()


file, *names = sys.argv[1:]
Path(file).write_text(json.dumps({name: in_a_child(name) for name in names}))
