"""The runtime of backends that compute on the host's processor."""
