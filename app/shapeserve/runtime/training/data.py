"""Check a whole data set against a model, before any step is taken."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shapeserve.errors import (
    InvalidRequest,
    MissingInput,
    ShapeMismatch,
    UnknownTensor,
    listing,
    quote,
    suggest,
)
from shapeserve.runtime.training.labels import LabelPort, fit_label, require
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import Port, Signature

_LABEL_NAMES = ("label", "labels", "y")


def prepare_data(
    signature: Signature, label_port: Port | None, data: Mapping[str, Array]
) -> dict[str, Array]:
    """The arrays under the model's names and in its dtypes. Preparing them again changes nothing.

    Each has one row for each example, whatever batch size the signature has. Only an input of
    one fixed shape may have none, and goes to every batch whole.
    """
    ports = [port for port in signature.main_inputs if label_port is None or port.name != "label"]
    if odd := [port.name for port in ports if port.kind != "tensor"]:
        raise InvalidRequest(f"a data set holds only tensors, which {listing(odd)} cannot take")
    sources = _match_names(ports, label_port, list(data))
    arrays = {p.name: p.convert(data[sources[p.name]]) for p in ports if p.name in sources}
    if label_port is not None:
        arrays["label"] = label_port.convert(data[sources["label"]])
    rows = count_rows(arrays)
    Signature([_any_rows(port, arrays, rows) for port in ports], ()).check(
        {port.name: arrays[port.name] for port in ports if port.name in arrays}
    )
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            require(np.isfinite(array), array, name, "a finite number")
    if label_port is not None:
        arrays["label"] = _checked_label(label_port, arrays["label"], rows)
    return arrays


def count_rows(arrays: Mapping[str, Array]) -> int:
    counts = {name: len(array) for name, array in arrays.items() if array.ndim}
    rows = counts.get("label", max(counts.values(), default=0))
    if rows == 0:
        raise ShapeMismatch("the data has no rows")
    return rows


def _match_names(ports: list[Port], label: Port | None, given: list[str]) -> dict[str, str]:
    """The name in the data for each of the model's."""
    names = [port.name for port in ports]
    sources = {name: name for name in names if name in given}
    spare = [name for name in given if name not in sources]
    if label is not None:
        found = [name for name in _LABEL_NAMES if name in spare]
        if not found:
            hint = f"call them 'label', 'labels' or 'y'; the data has {listing(given)}"
            raise MissingInput("the data has no labels", hint=hint, tensor="label")
        sources["label"] = found[0]
        spare.remove(found[0])
    if len(names) == len(spare) == 1 and names[0] not in sources and spare[0] not in _LABEL_NAMES:
        sources[names[0]] = spare.pop()
    if spare:
        raise UnknownTensor(
            f"the data has an array {quote(spare[0])}, which the model does not take",
            hint=suggest(spare[0], [*names, "label"] if label else names, "inputs"),
            tensor=spare[0][:200],
        )
    if missing := [port.name for port in ports if not port.optional and port.name not in sources]:
        raise MissingInput(f"the data has no array for {listing(missing)}", tensor=missing[0])
    return sources


def _any_rows(port: Port, arrays: Mapping[str, Array], rows: int) -> Port:
    """The port as it would be for the whole data set, once the rows have been counted."""
    array, dims = arrays.get(port.name), port.shape.dims
    if array is None or dims == ():
        return port
    # A fixed leading 1 is more likely an exported batch than a setting.
    if len(arrays) > 2 and port.shape.sizes == array.shape and len(array) > 1:
        return port
    if array.ndim and len(array) != rows and (dims is None or len(dims) == array.ndim):
        counts = ", ".join(f"{quote(name)} has {len(a)}" for name, a in arrays.items() if a.ndim)
        raise ShapeMismatch(
            f"the arrays need equally many rows: {counts}", tensor=port.name, axis=0
        )
    return port if dims is None else replace(port, shape=Shape((Dim(), *dims[1:])))


def _checked_label(port: Port, label: Array, rows: int) -> Array:
    if sizes := port.shape.sizes:
        label = fit_label(label, (rows, *(None if size < 0 else size for size in sizes[1:])))
    if isinstance(port, LabelPort):
        port.check_values(label)
    return label
