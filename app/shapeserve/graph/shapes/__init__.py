"""Output shapes without running. A dim that is not certain is reported as unknown."""

from shapeserve.graph.shapes.predictor import ShapePredictor

__all__ = ["ShapePredictor"]
