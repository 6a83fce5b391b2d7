"""Reading vLLM's configuration: what it asks for, and what is refused."""
