"""The runtime of backends whose device runs ahead of the host, on streams."""
