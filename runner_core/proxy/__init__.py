"""An OpenAI-compatible front for prefill and decode servers."""
