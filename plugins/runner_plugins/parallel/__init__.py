"""Context parallelism: splitting a batch's tokens or its KV cache between ranks."""
