"""Classifiers: which requests of a batch are decoding."""
