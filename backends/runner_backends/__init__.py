"""Devices. Each is found by its entry point, as a third party's would be."""
