"""Prove from a graph's structure that no row of a batch can affect another."""

from shapeserve.graph.rows.rules import RowsMayMix, RowsMix
from shapeserve.graph.rows.walk import find_row_axes, prove_rows_independent

__all__ = ["RowsMayMix", "RowsMix", "find_row_axes", "prove_rows_independent"]
