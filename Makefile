PYTHON ?= python3
BIN := .venv/bin
UV_VERSION := 0.13.15
KERNELS := $(wildcard backends/runner_backends/cpu/kernels/*)

# Kept bytecode takes a third off every import of vLLM after the first.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-old-vllm pages families matrix setup pin clean

demo: setup
	$(BIN)/runner-core generate "Explain in two sentences why the sky is blue."

# mypy uses the time in which the first tests wait for their servers.
test: setup
	$(BIN)/tox run -e lint
	$(BIN)/tox run-parallel --parallel-no-spinner -e types,tests

test-slow: setup
	$(BIN)/tox -e slow

test-old-vllm: setup
	$(BIN)/tox -e old-vllm

pages: setup
	PYTHONPATH=tests $(BIN)/python tests/pages/references.py

families: setup
	$(BIN)/tox -e families

matrix: setup
	$(BIN)/tox -e matrix

setup: .venv/.project

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==$(UV_VERSION)

.venv/.dependencies: requirements.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements.txt
	touch $@

.venv/.project: .venv/.dependencies pyproject.toml setup.py $(KERNELS)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --reinstall -e .
	touch $@

pin: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make pin" -o requirements.txt

clean:
	rm -rf .venv .tox build dist *.egg-info backends/runner_backends/cpu/*.so
