"""`shapeserve inspect`."""

import json
import os
from dataclasses import replace
from typing import Annotated, Any

import typer

from shapeserve.api.native.schemas import TensorInfo
from shapeserve.cli.logs import printable
from shapeserve.cli.options import LOCAL_LIMITS, ModelOptions, read_file, with_options
from shapeserve.errors import quote
from shapeserve.formats.operators import entry_names, is_description
from shapeserve.graph.traverse import standard_opset
from shapeserve.graph.weights import weight_tensors
from shapeserve.runtime.program import Program
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, TensorSpec
from shapeserve.tensors.spec import InputSpec
from shapeserve.wire.json_tensors import decode_value
from shapeserve.wire.json_text import parse_generally


@with_options(ModelOptions)
def inspect(
    options: ModelOptions,
    value: Annotated[
        list[str] | None, typer.Option(help="An input's value in JSON, such as k=5.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show a model's signature, its rules and whether it can be batched."""
    file, entry = options.file, options.entry
    entries: list[str | None] = [entry]
    if entry is None and file.suffix.lower() == ".json" and is_description(data := read_file(file)):
        entries = [*entry_names(data, quote(file.name))]
    specs, reports = options.input_specs(), []
    for name in entries:
        program = replace(options, entry=name).load()
        signature = _signature(program, specs, value, options.row_by_row)
        program = options.resize(program)
        id = file.stem if len(entries) == 1 else f"{file.stem}.{name}"
        files = {path.resolve() for path in (file, *program.origin.file.reader.companions)}
        size = sum(path.stat().st_size for path in files)
        reports.append(_facts(id, size, program, signature))
        if not as_json:
            print("\n".join(map(printable, _lines(reports[-1], signature))))
    if as_json:
        print(json.dumps(reports[0] if len(reports) == 1 else reports, indent=2))


def _signature(
    program: Program, specs: list[InputSpec], values: list[str] | None, row_by_row: bool | None
) -> Signature:
    signature = program.signature
    if not specs and not values:
        return signature
    given = {}
    for name, _, text in (value.partition("=") for value in values or ()):
        document = parse_generally(os.fsencode(text), LOCAL_LIMITS)
        given[name] = decode_value(document, signature.input(name), LOCAL_LIMITS)
    outputs = program.infer_shapes(specs, given, row_by_row)
    if specs:
        signature = signature.with_shapes(resize_inputs(signature, signature, specs))
    return Signature(signature.inputs.values(), outputs)


def _facts(id: str, size: int, program: Program, signature: Signature) -> dict[str, Any]:
    model, verdict = program.origin.read().model, program.judge_batching(program.find_sample())
    method, reason = program.variant.method, program.variant.reason

    return {
        "id": id,
        "size_bytes": size,
        "weights": sum(Shape(t.dims).num_elements() or 0 for t in weight_tensors(model).values()),
        "nodes": len(model.graph.node),
        "opset": standard_opset(model),
        "encrypted": program.origin.cipher is not None,
        "inputs": [_info(spec) for spec in signature.main_inputs],
        "outputs": [_info(spec) for spec in signature.outputs.values()],
        "rules": [
            f"{name}: " + " = ".join(f"{tensor}[{axis}]" for tensor, axis in places)
            for name, places in signature.named_dims().items()
            if len(places) > 1
        ],
        **({} if method == "dynamic" else {"resize": {"method": method, "reason": reason}}),
        "batching": {"enabled": verdict.enabled, "reason": verdict.reason},
    }


def _info(spec: TensorSpec) -> dict[str, Any]:
    return TensorInfo.of(spec).model_dump(exclude_unset=True)


def _lines(facts: dict[str, Any], signature: Signature) -> list[str]:
    batching, resize = facts["batching"], facts.get("resize")
    return [
        f"{facts['id']}  {facts['size_bytes']:,} bytes{', encrypted' * facts['encrypted']}, "
        f"{facts['weights']:,} weights, {facts['nodes']:,} nodes, opset {facts['opset']}",
        *(f"  input    {spec}" for spec in signature.main_inputs),
        *(f"  output   {spec}" for spec in signature.outputs.values()),
        *(f"  equal    {rule}" for rule in facts["rules"]),
        *([f"  resize   {resize['method']}: {resize['reason']}"] if resize else []),
        f"  batching {'on' if batching['enabled'] else 'off'}: {batching['reason']}",
    ]
