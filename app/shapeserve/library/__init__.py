"""The Python library: `Model` and `Graph`."""
