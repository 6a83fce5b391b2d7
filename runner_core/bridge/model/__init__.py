"""Building a vLLM model, loading its checkpoint, and converting its layers."""
