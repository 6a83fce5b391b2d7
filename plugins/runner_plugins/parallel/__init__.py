"""Plugins that span ranks: context parallelism, sending tokens to experts, and balancing the experts' load."""
