"""Our vLLM platforms, and what the worker does instead beside vLLM's own CUDA platform."""
