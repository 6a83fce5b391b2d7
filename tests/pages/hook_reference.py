"""Writes docs/hooks.md from the hookspecs."""

import inspect
import re
from pathlib import Path

from runner_strategies import hooks

PAGE = Path(__file__).parents[2] / "docs/hooks.md"
GROUPS = {"Each step": hooks.Decisions, "Start-up": hooks.StartUp, "A request's life": hooks.Lifecycle}


def page():
    lines = ["# Hooks", "", "`make pages` writes this from `runner_strategies/hooks.py`.", "", inspect.getdoc(hooks)]
    for title, group in GROUPS.items():
        lines += ["", f"## {title}", "", inspect.getdoc(group)]
        for name, hook in vars(group).items():
            if inspect.isfunction(hook):
                signature = re.search(r"def .*?:$", inspect.getsource(hook), re.DOTALL | re.MULTILINE)[0]
                lines += ["", f"### `{name}`", "", "```python", signature, "```", "", inspect.getdoc(hook)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
