import pytest

from runner_core.memory import Needs, kv_bytes
from runner_strategies import DeviceMemory

NEEDS = Needs(weights=1000, graphs=10, activations=20, logits=30, plugin_scratch=40)


@pytest.mark.parametrize(
    ("free", "changes", "expected"),
    [
        (8000, {}, 500),  # the modest default
        (8000, {"all_requests": 300}, 300),  # no more than could ever be used
        (8000, {"one_request": 900}, 900),  # but room for the longest request
        (400, {}, 260),  # and never more than is free
        (8000, {"share": 0.5}, 3900),
        (2000, {"share": 0.5}, 1700),
        (8000, {"exact": 7777}, 7777),
    ],
)
def test_kv_size(free, changes, expected):
    options = {"one_request": 100, "all_requests": 5000, "exact": None, "share": None, **changes}
    assert kv_bytes(NEEDS, DeviceMemory(10_000, free, modest_kv=500), **options) == expected
