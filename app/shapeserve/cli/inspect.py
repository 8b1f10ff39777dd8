"""`shapeserve inspect`."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from shapeserve.api.schemas import TensorInfo
from shapeserve.cli.logs import printable
from shapeserve.cli.options import (
    LOCAL_LIMITS,
    Entry,
    KeyFiles,
    ModelPath,
    Shapes,
    open_program,
    parse_shapes,
    read_file,
)
from shapeserve.formats.operators import entry_names, is_description
from shapeserve.graph.traverse import standard_opset
from shapeserve.graph.weights import weight_tensors
from shapeserve.runtime.program import Program
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Port, Signature
from shapeserve.wire.json_tensors import decode_value
from shapeserve.wire.json_text import parse_generally


def inspect(
    file: ModelPath,
    shape: Shapes = None,
    value: Annotated[
        list[str] | None, typer.Option(help="An input's value in JSON, such as k=5.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    key_file: KeyFiles = None,
    entry: Entry = None,
) -> None:
    """Show a model's signature, its rules and whether it can be batched."""
    entries: list[str | None] = [entry]
    if entry is None and file.suffix.lower() == ".json" and is_description(data := read_file(file)):
        entries = [*entry_names(data)]
    reports = []
    for name in entries:
        program = open_program(file, key_file, name)
        signature = _signature(program, shape, value)
        id = file.stem if len(entries) == 1 else f"{file.stem}.{name}"
        reports.append(_facts(id, file.stat().st_size, program, signature))
        if not as_json:
            print("\n".join(map(printable, _lines(reports[-1], signature))))
    if as_json:
        print(json.dumps(reports[0] if len(reports) == 1 else reports, indent=2))


def _signature(program: Program, shapes: list[str] | None, values: list[str] | None) -> Signature:
    signature, specs = program.signature, parse_shapes(shapes)
    if not specs and not values:
        return signature
    given = {}
    for name, _, text in (value.partition("=") for value in values or ()):
        document = parse_generally(text.encode(errors="replace"), LOCAL_LIMITS)
        given[name] = decode_value(document, signature.input(name), LOCAL_LIMITS)
    outputs = program.infer_shapes(specs, given)
    if specs:
        signature = signature.with_shapes(resize_inputs(signature, signature, specs))
    return Signature(signature.inputs.values(), outputs)


def _facts(id: str, size: int, program: Program, signature: Signature) -> dict[str, Any]:
    model, verdict = program.graph().model, program.judge_batching()

    def specs(ports: Iterable[Port]) -> list[dict[str, Any]]:
        return [TensorInfo.of(port).model_dump(exclude_unset=True) for port in ports]

    return {
        "id": id,
        "size_bytes": size,
        "weights": sum(Shape(t.dims).num_elements() or 0 for t in weight_tensors(model).values()),
        "nodes": len(model.graph.node),
        "opset": standard_opset(model),
        "encrypted": program.origin.cipher is not None,
        "inputs": specs(signature.main_inputs),
        "outputs": specs(signature.outputs.values()),
        "rules": [
            f"{name}: " + " = ".join(f"{tensor}[{axis}]" for tensor, axis in places)
            for name, places in signature.named_dims().items()
            if len(places) > 1
        ],
        "batching": {"enabled": verdict.enabled, "reason": verdict.reason},
    }


def _lines(facts: dict[str, Any], signature: Signature) -> list[str]:
    batching = facts["batching"]
    return [
        f"{facts['id']}  {facts['size_bytes']:,} bytes{', encrypted' * facts['encrypted']}, "
        f"{facts['weights']:,} weights, {facts['nodes']:,} nodes, opset {facts['opset']}",
        *(f"  input    {port}" for port in signature.main_inputs),
        *(f"  output   {port}" for port in signature.outputs.values()),
        *(f"  equal    {rule}" for rule in facts["rules"]),
        f"  batching {'on' if batching['enabled'] else 'off'}: {batching['reason']}",
    ]
