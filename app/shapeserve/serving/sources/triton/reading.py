"""Parse and check a ModelConfig, in protobuf's text format or in JSON."""

import json
import re
from collections import Counter
from functools import lru_cache

from google.protobuf import json_format, text_format

from shapeserve.errors import InvalidSettings, quote, suggest
from shapeserve.files import inner_path
from shapeserve.graph.interface import Reshape
from shapeserve.protos import Message
from shapeserve.serving.sources.source import UserFile
from shapeserve.serving.sources.triton.config import MODEL_FILE, Tensor, TritonConfig
from shapeserve.serving.sources.triton.scheduling import read_sequences, read_steps
from shapeserve.serving.sources.triton.schema import SCHEMA, TritonConfigMessage
from shapeserve.serving.sources.triton.support import THREADS_PARAMETER, ignored, refusals
from shapeserve.tensors.convert import MAX_RANK
from shapeserve.text import decode, read_text

_MAX_BYTES = 1 << 20
_MAX_THREADS = 1024
_MAX_MESSAGE = 300
_GIVEN = "the config"
_UNKNOWN_FIELD = re.compile(r'"inference\.([\w.]+)" has no field named "([^"]*)"')


@lru_cache(maxsize=4096)
def read_file(file: UserFile) -> TritonConfig:
    name = file.path.name
    return _interpret(_parse_text(read_text(file.path, _MAX_BYTES), name), name)


@lru_cache(maxsize=4096)
def read_json(text: str) -> TritonConfig:
    return _interpret(_parse_json(text), _GIVEN)


def as_json(given: str | bytes) -> str:
    """The one spelling that is stored, of JSON text or of the bytes of a config.pbtxt."""
    if len(given) > _MAX_BYTES:
        raise InvalidSettings(f"{_GIVEN} is larger than {_MAX_BYTES} bytes")
    if isinstance(given, str):
        config = _parse_json(given)
    else:
        config = _parse_text(decode(given, _GIVEN, InvalidSettings), _GIVEN)
    return json_format.MessageToJson(config, preserving_proto_field_name=True, indent=None)


def _parse_text(text: str, origin: str) -> Message:
    try:
        return text_format.Parse(text, TritonConfigMessage())
    except text_format.ParseError as error:
        line = error.GetLine()
        place = origin if line is None else f"{origin}, line {line}"
        # The parser starts with the position, and may go on to repeat the whole line.
        reason = re.sub(r"^\d+(:\d+)? : ('.*': )?", "", str(error))
        raise InvalidSettings(f"{place}: {_explain(reason)}") from error
    except (ValueError, RecursionError) as error:  # such as an enum's number that overflows
        raise InvalidSettings(f"{origin}: {_explain(str(error))}") from error


def _parse_json(text: str) -> Message:
    try:
        if not isinstance(document := json.loads(text), dict):
            raise ValueError(f"expected a JSON object, got {quote(document)}")
        json.dumps(document, ensure_ascii=False).encode()  # protobuf trips over lone surrogates
        return json_format.ParseDict(document, TritonConfigMessage())
    except (json_format.ParseError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidSettings(f"{_GIVEN}: {_explain(str(error))}") from error


def _explain(reason: str) -> str:
    if unknown := _UNKNOWN_FIELD.search(reason):
        message, name = unknown.groups()
        fields = list(SCHEMA[message].DESCRIPTOR.fields_by_name)
        return f"unknown field {quote(name)}; {suggest(name, fields, 'fields')}"
    return reason[:_MAX_MESSAGE].encode(errors="replace").decode()


def _interpret(config: Message, origin: str) -> TritonConfig:
    if refused := refusals(config):
        raise InvalidSettings(f"{origin}: cannot serve a model with {', '.join(refused)}")
    try:
        if config.max_batch_size < 0:
            raise ValueError("max_batch_size cannot be negative")
        model_file = _file(config, "default_model_filename")
        return TritonConfig(
            origin=origin,
            message=config.SerializeToString(deterministic=True),
            name=config.name,
            max_batch_size=config.max_batch_size,
            inputs=_tensors(config, "input"),
            outputs=_tensors(config, "output"),
            label_files={
                o.name: _file(o, "label_filename") for o in config.output if o.label_filename
            },
            model_file=None if model_file in ("", MODEL_FILE) else model_file,
            versions=_versions(config.version_policy),
            threads=_threads(config),
            instances=sum(max(group.count, 1) for group in config.instance_group) or 1,
            kinds=frozenset(_enum(group, "kind") for group in config.instance_group),
            max_queue=config.dynamic_batching.default_queue_policy.max_queue_size or None,
            priority_levels=config.dynamic_batching.priority_levels,
            default_priority=config.dynamic_batching.default_priority_level,
            ignored=tuple(ignored(config)),
            steps=read_steps(config),
            sequences=read_sequences(config),
        )
    except ValueError as error:
        raise InvalidSettings(f"{origin}: {error}") from error


def _tensors(config: Message, side: str) -> tuple[Tensor, ...]:
    listed = getattr(config, side)
    for name, count in Counter(tensor.name for tensor in listed).items():
        if not name:
            raise ValueError(f"an {side} has no name")
        if count > 1:
            raise ValueError(f"{side} {quote(name)} is listed {count} times")
    batch = (-1,) if config.max_batch_size else ()
    return tuple(_tensor(tensor, f"{side} {quote(tensor.name)}", batch) for tensor in listed)


def _tensor(tensor: Message, what: str, batch: tuple[int, ...]) -> Tensor:
    for sizes in tensor.dims, tensor.reshape.shape:
        if len(sizes) >= MAX_RANK or any(size < 1 and size != -1 for size in sizes):
            raise ValueError(
                f"{what}: a shape has under {MAX_RANK} dims, each positive or -1; "
                f"got {quote(list(sizes))}"
            )
    dims, reshape = (*batch, *tensor.dims), (*batch, *tensor.reshape.shape)
    is_reshaped = tensor.HasField("reshape") and reshape != dims
    if is_reshaped and not (tensor.dims and Reshape(tensor.name, dims, reshape).keeps_elements):
        raise ValueError(
            f"{what}: dims {list(tensor.dims)} and reshape {list(tensor.reshape.shape)} "
            "do not hold the same elements"
        )
    return Tensor(
        tensor.name,
        _enum(tensor, "data_type") if tensor.data_type else None,
        dims if tensor.dims else None,
        reshape if is_reshaped else None,
    )


def _enum(message: Message, field: str) -> str:
    """The parsers accept any number for an enum."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    if (number := getattr(message, field)) not in values:
        raise ValueError(f"{number} is not a {field}")
    return str(values[number].name)


def _file(message: Message, field: str) -> str:
    if not (name := getattr(message, field)):
        return ""
    if (path := inner_path(name)) is None:
        raise ValueError(f"{field} {quote(name)} is hidden or lies outside the model's folder")
    return path


def _versions(policy: Message) -> int | tuple[int, ...] | None:
    if policy.HasField("specific"):
        return tuple(policy.specific.versions)
    return None if policy.HasField("all") else policy.latest.num_versions or 1


def _threads(config: Message) -> int | None:
    if THREADS_PARAMETER not in config.parameters:
        return None
    text = config.parameters[THREADS_PARAMETER].string_value.strip()
    if not re.fullmatch("[0-9]{1,4}", text) or int(text) > _MAX_THREADS:
        raise ValueError(f"{THREADS_PARAMETER} is from 0 to {_MAX_THREADS}, got {quote(text)}")
    return int(text) or None
