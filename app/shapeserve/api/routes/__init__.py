"""The routes that FastAPI dispatches and documents."""

from shapeserve.api.routes import (
    docs,
    health,
    invoke,
    metadata,
    models,
    predict,
    shapes,
    training,
    weights,
)

ROUTERS = [
    module.router
    for module in (predict, invoke, models, shapes, weights, training, health, metadata, docs)
]
