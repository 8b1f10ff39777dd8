"""Protobuf classes from compact tables, in a pool of their own.

Clients and frameworks declare the same names in protobuf's default pool, so ours stay out of it.

A message is a list of fields, `NUMBER NAME TYPE`, with commas between them:

    1 name string               a scalar, a message or an enum, found as in a .proto file
    2 dims int64*               repeated
    3 tags string:Tag           a map
    4 zero bool data            a member of the oneof `data`; a oneof's members stand together

`Outer.Inner` names a nested message or enum, and comes after `Outer`. An enum is the names of its
values, which count up from 0.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any  # the classes are made at run time, so their fields have no static types

_Field = descriptor_pb2.FieldDescriptorProto


class Schema:
    """The equal of one .proto file. It may use the types of the schema that it `extends`."""

    def __init__(
        self,
        package: str,
        messages: Mapping[str, str],
        enums: Mapping[str, str] | None = None,
        *,
        extends: "Schema | None" = None,
        syntax: Literal["proto2", "proto3"] = "proto3",
    ) -> None:
        self._package = package
        self._pool: Any = extends._pool if extends else descriptor_pool.DescriptorPool()
        self._file: str = f"{package}/{next(iter(messages))}.proto"
        self._types: dict[str, _Field.Type.ValueType] = dict(extends._types) if extends else {}
        self._types |= {f".{package}.{name}": _Field.TYPE_MESSAGE for name in messages}
        self._types |= {f".{package}.{name}": _Field.TYPE_ENUM for name in enums or {}}

        file = descriptor_pb2.FileDescriptorProto(name=self._file, package=package, syntax=syntax)
        file.dependency.extend([extends._file] if extends else [])
        built: dict[str, descriptor_pb2.DescriptorProto] = {}
        for path, fields in messages.items():
            outer, _, name = path.rpartition(".")
            built[path] = (built[outer].nested_type if outer else file.message_type).add(name=name)
            for field in filter(str.strip, fields.split(",")):
                self._add_field(built[path], f".{package}.{path}", *field.split())
        for path, values in (enums or {}).items():
            outer, _, name = path.rpartition(".")
            enum = (built[outer].enum_type if outer else file.enum_type).add(name=name)
            for number, value in enumerate(values.split()):
                enum.value.add(name=value, number=number)
        self._pool.Add(file)

    def __getitem__(self, name: str) -> Message:
        """The class of a message."""
        descriptor = self._pool.FindMessageTypeByName(f"{self._package}.{name}")
        return message_factory.GetMessageClass(descriptor)

    def _add_field(
        self,
        message: descriptor_pb2.DescriptorProto,
        scope: str,
        number: str,
        name: str,
        kind: str,
        oneof: str | None = None,
    ) -> None:
        field = message.field.add(name=name, number=int(number))
        repeated = kind.endswith("*") or ":" in kind
        field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        if oneof is not None:
            if oneof not in [declared.name for declared in message.oneof_decl]:
                message.oneof_decl.add(name=oneof)
            field.oneof_index = len(message.oneof_decl) - 1
        if ":" in kind:
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            key, value = kind.split(":")
            self._add_field(entry, scope, "1", "key", key)
            self._add_field(entry, scope, "2", "value", value)
            field.type, field.type_name = field.TYPE_MESSAGE, f"{scope}.{entry.name}"
        elif kind.islower():
            field.type = getattr(field, f"TYPE_{kind.removesuffix('*').upper()}")
        else:
            field.type_name = self._resolve(kind.removesuffix("*"), scope)
            field.type = self._types[field.type_name]

    def _resolve(self, name: str, scope: str) -> str:
        while scope and f"{scope}.{name}" not in self._types:
            scope = scope.rpartition(".")[0]
        return f"{scope}.{name}"
