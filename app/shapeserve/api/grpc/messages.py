"""Read what a client sent."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from shapeserve.errors import InvalidRequest
from shapeserve.protos import Message


def parse(kind: Message, body: bytes) -> Message:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def parameter_values(parameters: Mapping[str, Message]) -> dict[str, Any]:
    return {
        key: getattr(parameter, choice)
        for key, parameter in parameters.items()
        if (choice := parameter.WhichOneof("choice"))
    }
