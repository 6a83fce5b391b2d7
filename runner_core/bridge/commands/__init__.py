"""What the command line needs of vLLM."""
