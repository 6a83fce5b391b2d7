"""The words that the proxy, the scheduler companion and the worker share about a request that changes servers."""

HANDED_BACK = "recomputed"  # the stop reason of a request that a decode server gave up
RESUME = "runner_resume"  # in extra_args: the tokens that the request has generated elsewhere
RESUMED_COUNT = "runner_resumed_count"  # in extra_args: how many of them the scheduler added to the prompt
REQUEST_FAULT = "this request cannot be answered"  # begins the message of an error that any server would repeat
