"""The TOML profile: its schema, and how it is read."""
