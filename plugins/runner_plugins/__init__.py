"""One module or folder for each behaviour. Each is found by its entry point, as a third party's would be."""

import sys

from runner_plugins.old_paths import OldPaths

BORROWS_INPUTS = True  # no hook here changes a pass's input tensors, or keeps them for a later pass

# It goes first, or Python would load a moved package's modules a second time under their old names.
sys.meta_path.insert(0, OldPaths())
