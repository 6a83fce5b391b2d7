"""All that faces vLLM. An upgrade of vLLM should touch this package and the plugins' adapters only."""
