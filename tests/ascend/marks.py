"""The decorator for tests that need the emulated device."""

import functools

import ascend
from ascend import wheel
from support.ranks import apart


def emulated(test):
    """Runs a test in a process of its own, with the emulation installed."""

    @functools.wraps(test)
    def inside(**arguments):
        ascend.install()
        test(**arguments)

    @functools.wraps(test)
    def outside(**arguments):
        wheel.contents()  # while there is still a network
        apart(inside)(**arguments)

    return outside
