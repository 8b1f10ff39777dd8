"""Prove from a graph's structure that no row of a batch can affect another."""

from shapeserve.graph.rows.facts import RowsMayMix
from shapeserve.graph.rows.walk import RowWalk

__all__ = ["RowWalk", "RowsMayMix"]
