"""Running on several processes."""
