"""Triton's system shared memory extension: who may use it, and what a tensor's parameters name."""

from typing import Any

from shapeserve.api.access import Access
from shapeserve.api.exchange import Exchange
from shapeserve.api.open_inference.envelopes import TensorParameters
from shapeserve.errors import Forbidden, InvalidRequest, quote
from shapeserve.serving.registry import Registry
from shapeserve.serving.shared_memory import Region, Regions


def regions_for(registry: Registry, access: Access, exchange: Exchange) -> Regions:
    if not registry.settings.shared_memory:
        raise _turned_off()
    access.require_admin(exchange)
    return registry.team.regions


def named_region(exchange: Exchange, tensor: str, parameters: TensorParameters) -> Region | None:
    name, size = parameters.shared_memory_region, parameters.shared_memory_byte_size
    if name is None and size is None:
        return None
    regions = exchange.regions()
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
