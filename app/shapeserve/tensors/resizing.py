"""The rules of `resize`: from a signature and some specs to the new input shapes."""

from collections.abc import Sequence
from dataclasses import replace

from shapeserve.errors import DtypeMismatch, InvalidSpec, ShapeMismatch, quote
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import Port, Signature
from shapeserve.tensors.spec import InputSpec


def resize_inputs(
    current: Signature, exported: Signature, specs: Sequence[InputSpec]
) -> dict[str, Shape]:
    """Pin, bound or reopen the dims in `specs`, and the dims that share their names."""
    changed = {
        port.name: replace(port, shape=_resize_shape(port, exported.inputs[port.name], spec))
        for port, spec in zip(_targets(current, specs), specs, strict=True)
    }
    _tie_new_batches(changed, current, exported)
    shared = _shared_dims(list(changed.values()))
    ports = [changed.get(name, port) for name, port in current.inputs.items()]
    return {port.name: _follow(port, shared).shape for port in ports}


def _tie_new_batches(changed: dict[str, Port], current: Signature, exported: Signature) -> None:
    """A static export names no dims, but the rows of its inputs belong together."""
    opened = [
        port
        for port in (current.inputs | changed).values()
        if exported.opens_batch(port.name, port.shape)
    ]
    name = next(filter(None, ((port.shape.dims or ())[0].name for port in opened)), None)
    if name is None:
        name = "batch"
        while any(axis for _, axis in current.named_dims().get(name, ())):
            name += "'"
    for port in opened:
        if port.name in changed:
            batch, *others = port.shape.dims or ()
            changed[port.name] = replace(port, shape=Shape([replace(batch, name=name), *others]))


def _targets(signature: Signature, specs: Sequence[InputSpec]) -> list[Port]:
    if not specs:
        raise InvalidSpec("a resize needs at least one input")
    if all(spec.name is None for spec in specs) and len(specs) == len(signature.main_inputs):
        return signature.main_inputs
    ports: dict[str, Port] = {}
    for spec in specs:
        if spec.name is None:
            raise InvalidSpec("name each spec, or give one for every input, in order")
        if spec.name in ports:
            raise InvalidSpec(f"input {quote(spec.name)} is given twice", tensor=spec.name)
        ports[spec.name] = signature.input(spec.name)
    return list(ports.values())


def _resize_shape(port: Port, exported: Port, spec: InputSpec) -> Shape:
    _check_resizable(port, spec)
    wanted = spec.get_shape().dims
    if wanted is None:
        return exported.shape
    if exported.shape.dims is not None and len(wanted) != len(exported.shape.dims):
        raise ShapeMismatch(
            f"input {port.name!r} has rank {len(exported.shape.dims)} with shape "
            f"{exported.shape}, and cannot take rank {len(wanted)}",
            tensor=port.name,
            expected=str(exported.shape),
            got=list(spec.shape or ()),
        )
    unknown = (Dim(),) * len(wanted)
    before = port.shape.dims if port.shape.dims and len(port.shape.dims) == len(wanted) else unknown
    dims = []
    for dim, old, original in zip(wanted, before, exported.shape.dims or unknown, strict=True):
        renamed = spec.dim_names is not None and (dim.name is not None or not dim.is_fixed)
        reopened = not dim.is_fixed and spec.shape_range is None and not original.is_fixed
        dims.append(replace(original if reopened else dim, name=dim.name if renamed else old.name))
    return Shape(tuple(dims))


def _check_resizable(port: Port, spec: InputSpec) -> None:
    if port.kind != "tensor":
        raise InvalidSpec(f"input {port.name!r} is a {port.kind}; only tensors can be resized")
    if "dtype" in spec.model_fields_set and spec.dtype != port.dtype.name:
        raise DtypeMismatch(
            f"input {port.name!r} is {port.dtype}, and a resize cannot make it {spec.dtype}",
            tensor=port.name,
            expected=port.dtype.name,
            got=spec.dtype,
        )


def _shared_dims(ports: list[Port]) -> dict[str, Dim]:
    shared: dict[str, Dim] = {}
    for port in ports:
        for axis, dim in enumerate(port.shape.dims or ()):
            if dim.name is None:
                continue
            earlier = shared.get(dim.name, dim)
            if (both := earlier.intersect(dim)) is None:
                raise ShapeMismatch(
                    f"input {port.name!r}, axis {axis}: the dim {dim.name!r} cannot be both "
                    f"{earlier} and {dim}",
                    hint="if the two need not be equal, give them different dim_names",
                    tensor=port.name,
                    axis=axis,
                    expected=str(earlier),
                    got=dim.size,
                )
            shared[dim.name] = both
    return shared


def _follow(port: Port, shared: dict[str, Dim]) -> Port:
    if port.shape.dims is None or port.kind != "tensor":
        return port
    dims = tuple(shared.get(dim.name, dim) if dim.name else dim for dim in port.shape.dims)
    return replace(port, shape=Shape(dims))
