"""Keeps garbage collection short in a process that starts hundreds of engines.

vLLM freezes all objects as an engine starts. As it stops, vLLM unfreezes them and collects. That collection visits
every imported module, and takes three times as long as starting a tiny engine. So the tests decide what is frozen.
"""

import gc

freeze, unfreeze = gc.freeze, gc.unfreeze


def take_over():
    """From now on, `gc.freeze` and `gc.unfreeze` do nothing. This module keeps the real ones."""
    gc.freeze = gc.unfreeze = lambda: None
    gc.set_threshold(50_000)  # the default spends a sixth of vLLM's import on collections


def collect_and_freeze():
    """Frees the last engine. Later collections skip whatever is still alive."""
    gc.collect()
    freeze()
