"""Attention plugins: each owns some or all of a model's attention layers."""
