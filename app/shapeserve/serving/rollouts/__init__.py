"""Bring in a new version safely: check it against the one that serves, and try it on traffic."""
