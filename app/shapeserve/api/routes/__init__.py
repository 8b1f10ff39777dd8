"""The routes that FastAPI dispatches and documents."""

from shapeserve.api.routes import (
    console,
    docs,
    health,
    invoke,
    metadata,
    models,
    models_v1,
    predict,
    repository,
    shapes,
    shared_memory,
    training,
    weights,
)

_NATIVE = (predict, invoke, models, shapes, weights, training, health)
_OTHER_PROTOCOLS = (metadata, repository, shared_memory, models_v1)

ROUTERS = [module.router for module in (*_NATIVE, *_OTHER_PROTOCOLS, docs, console)]
