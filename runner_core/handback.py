"""Strings that the proxy, the scheduler and the worker share.

A decode server *hands back* a request when it would otherwise have to prefill it again, as after a preemption. The
proxy then sends the request through a prefill server once more.
"""

HANDED_BACK = "recomputed"  # the stop reason of a request that a decode server gave up
RESUME = "runner_resume"  # in extra_args: the tokens that the request has generated elsewhere
RESUMED_COUNT = "runner_resumed_count"  # in extra_args: how many of them the scheduler added to the prompt
REQUEST_FAULT = "this request cannot be answered"  # begins the message of an error that any server would repeat
