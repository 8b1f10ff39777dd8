"""Triton's system shared memory extension: who may use it, and what a tensor's parameters name."""

from typing import Any

from shapeserve.api.access import Access
from shapeserve.api.exchange import Exchange
from shapeserve.api.open_inference.envelopes import TensorParameters
from shapeserve.errors import Forbidden, InvalidRequest, quote
from shapeserve.serving.registry import Registry
from shapeserve.serving.shared_memory import Region, Regions

_STATE_KEY = "shapeserve.shared_memory"


def request_state(registry: Registry, access: Access) -> dict[str, Any] | None:
    """ASGI's `state`, by which an inference request, which has no route, finds the regions."""
    return (
        {_STATE_KEY: (access, registry.team.regions)} if registry.settings.shared_memory else None
    )


def named_region(exchange: Exchange, tensor: str, parameters: TensorParameters) -> Region | None:
    name, size = parameters.shared_memory_region, parameters.shared_memory_byte_size
    if name is None and size is None:
        return None
    if _STATE_KEY not in exchange.scope.get("state", ()):
        raise _turned_off()
    state: tuple[Access, Regions] = exchange.scope["state"][_STATE_KEY]
    access, regions = state
    access.require_admin(exchange)
    if name is None or size is None:
        raise InvalidRequest(
            f"tensor {quote(tensor)}: 'shared_memory_region' and 'shared_memory_byte_size' "
            "go together"
        )
    return regions.get(name).part(parameters.shared_memory_offset, size)


def register(registry: Registry, name: str, key: str, offset: int, byte_size: int) -> None:
    if not registry.settings.shared_memory:
        raise _turned_off()
    registry.team.regions.register(name, key, offset, byte_size)


def unregister(registry: Registry, name: str | None) -> None:
    if registry.settings.shared_memory:
        registry.team.regions.unregister(name)


def status(registry: Registry, name: str | None) -> list[dict[str, Any]]:
    if not registry.settings.shared_memory:
        if name is not None:
            raise _turned_off()
        return []
    regions = registry.team.regions
    return [
        {"name": each.name, "key": each.key, "offset": each.offset, "byte_size": each.byte_size}
        for each in (regions.all() if name is None else [regions.get(name)])
    ]


def refuse_cuda() -> InvalidRequest:
    return InvalidRequest("CUDA shared memory is not supported", hint="use system shared memory")


def _turned_off() -> Forbidden:
    return Forbidden("shared memory is turned off", hint="start the server with --shared-memory")
