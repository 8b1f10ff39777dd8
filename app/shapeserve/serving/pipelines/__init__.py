"""Chain models in the server: by declared steps, or from a `handle` hook."""
