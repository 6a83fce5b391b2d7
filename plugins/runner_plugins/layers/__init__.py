"""Plugins that convert a loaded model's layers, so that they compute on the backend."""
