"""Writes the two pages that are generated from docstrings."""

import conftest  # noqa: F401  the tests' environment, which must be set before vLLM is imported
from pages import api_reference, hook_reference

if __name__ == "__main__":
    for reference in (api_reference, hook_reference):
        reference.PAGE.write_text(reference.page())
