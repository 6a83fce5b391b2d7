"""The operations' portable defaults: plain torch, which also defines what every kernel must compute.

A function whose name ends in `_on_host` reads tensors' values in Python. It does only the work that is needed, and is
the easiest to check by eye. Its `_static` twin has shapes that do not depend on values, so it never waits for a
device and can be captured there. `Backend.reads_on_host` chooses between them.
"""
