"""Speak HTTP: decode, delegate to `serving`, encode."""
