"""`Graph`: a model file that has been opened, for one `Model` or several to be built from."""

from collections.abc import Callable, Sequence
from typing import Concatenate, Generic, ParamSpec, TypeAlias

import numpy as np

from shapeserve.errors import InvalidModel, InvalidSettings, InvalidState, quote
from shapeserve.formats.model_file import ModelFile, ModelType
from shapeserve.formats.readers import PathOrBytes, open_reader

Key: TypeAlias = bytes | bytearray | str | Sequence[str]
P = ParamSpec("P")


class _OnClassOrInstance(Generic[P]):
    """Allows both Java's `Graph().load(path)` and the more Pythonic `Graph.load(path)`."""

    def __init__(self, method: Callable[Concatenate["Graph", P], "Graph"]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, graph: "Graph | None", owner: type["Graph"]) -> Callable[P, "Graph"]:
        def call(*args: P.args, **kwargs: P.kwargs) -> Graph:
            return self._method(graph or owner(), *args, **kwargs)

        return call


class Graph:
    _file: ModelFile | None = None

    @_OnClassOrInstance
    def load(
        self,
        source: PathOrBytes,
        dec_key: Key | None = None,
        dec_mode: str | None = None,
        *,
        entry: str | None = None,
    ) -> "Graph":
        """Open and check a model: `Graph.load(path)`, or `Graph().load(path)` as in Java."""
        file = open_model(source, None, dec_key, dec_mode, entry)
        file.read()
        self._file = file
        return self

    def free(self) -> None:
        """Models that were built from this graph go on working."""
        self._file = None


def open_model(
    source: PathOrBytes | Graph,
    model_type: object,
    key: Key | None,
    mode: str | None,
    entry: str | None,
) -> ModelFile:
    if isinstance(source, Graph):
        if source._file is None:
            raise InvalidState("this graph is not loaded, or was freed")
        return source._file
    is_known = isinstance(model_type, int | np.integer) and model_type in tuple(ModelType)
    if model_type is not None and not is_known:
        shown = quote(model_type) if isinstance(model_type, int) else type(model_type).__name__
        raise InvalidModel(f"model_type is a ModelType, got {shown}")
    return ModelFile(
        open_reader(source),
        keys=() if key is None else (key_bytes(key),),
        mode=mode,
        must_be_encrypted=key is not None,
        model_type=ModelType(model_type) if isinstance(model_type, int) else None,
        entry=entry,
    )


def key_bytes(key: Key) -> bytes:
    """Text gives one byte for each character, as Java's `char[]` does."""
    try:
        return bytes(key) if isinstance(key, bytes | bytearray) else "".join(key).encode("latin-1")
    except (TypeError, UnicodeEncodeError):
        raise InvalidSettings("a key is bytes, or text of one byte a character") from None
