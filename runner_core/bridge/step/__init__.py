"""One step in vLLM's terms: the scheduler's output, the KV cache, connectors and results."""
