"""`shapeserve compare`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Protocol

import onnx
import typer

from shapeserve.cli.logs import printable
from shapeserve.cli.measuring.data import DataOptions
from shapeserve.cli.measuring.local import LocalModel
from shapeserve.cli.options import KeyFiles, ModelOptions, model_file, with_options
from shapeserve.cli.scorers import OpenModel
from shapeserve.errors import InvalidRequest, ShapeserveError
from shapeserve.tensors.difference import Difference, add_up, compare_labels, compare_outputs
from shapeserve.tensors.signature import Tensors

_MODEL = "A file, folder or URL; with --url, ID@VERSION."


class Side(Protocol):
    size: int | None
    labels: Mapping[str, Sequence[object]]  # by output

    @property
    def seconds(self) -> float: ...

    @property
    def rows(self) -> int: ...

    @property
    def takes_text(self) -> bool: ...

    def made_up(self) -> list[Tensors]: ...

    def answers(self, made_up: Sequence[Tensors]) -> Iterator[Tensors]: ...

    def time_again(self, made_up: Sequence[Tensors]) -> None: ...


@dataclass(frozen=True)
class Comparison:
    data: str
    outputs: dict[str, Difference]
    rows: int
    seconds: tuple[float, float]
    sizes: tuple[int | None, int | None]

    @classmethod
    def of(cls, a: Side, b: Side, data: DataOptions) -> "Comparison":
        is_made_up = data.kind == "made-up"
        made_up = a.made_up() if is_made_up and not a.takes_text else []
        sides = _naming("A", a.answers(made_up)), _naming("B", b.answers(made_up))
        outputs: dict[str, Difference] = {}
        for first, second in _in_step(*sides) if data.format else zip(*sides, strict=True):
            outputs = add_up(outputs, compare_outputs(first, second))
        if not any(each.values or each.mismatch for each in outputs.values()):
            raise InvalidRequest(f"{data.name(is_text=a.takes_text)!r} has no rows, or no outputs")
        outputs = add_up(outputs, compare_labels(a.labels, b.labels))
        for side in a, b:
            side.time_again(made_up)
        return cls(
            data.name(is_text=a.takes_text),
            outputs,
            a.rows,
            (a.seconds, b.seconds),
            (a.size, b.size),
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"outputs": {n: each.as_json() for n, each in self.outputs.items()}}

    def lines(self) -> Iterator[str]:
        yield f"{self.rows:,} {'row' if self.rows == 1 else 'rows'} of {self.data}"
        for name, found in self.outputs.items():
            yield f"output {name}: {', '.join(_findings(found))}"
        a, b = (1000 * seconds / self.rows for seconds in self.seconds)
        yield f"time for a row: {a:.3g} ms, then {b:.3g} ms ({a / b:.2f} times as fast)"
        if (first := self.sizes[0]) and (second := self.sizes[1]):
            yield f"size: {first:,} bytes, then {second:,} ({second / first:.0%})"


@with_options(DataOptions)
def compare(
    data: DataOptions,
    a: Annotated[str, typer.Argument(help=_MODEL)],
    b: Annotated[str, typer.Argument(help="The one to compare with it.")],
    tolerance: Annotated[
        float, typer.Option(help="Exit with 1 past this difference, or if a label differs.", min=0)
    ] = 1e-4,
    url: Annotated[str | None, typer.Option(help="The server that has both.")] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Run A in float32, and B in int8.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    key_file: KeyFiles = None,
) -> None:
    """Run two models on the same data, and say how their answers, speed and size differ."""
    if url is not None:
        from shapeserve.cli.measuring.served import served_versions

        if int8:
            raise InvalidRequest("--int8 is for files; a served model has its settings file")
        with served_versions(url, (a, b), data) as sides:
            found = Comparison.of(sides[0], sides[1], data)
    else:
        first, second = (
            ModelOptions(model_file(m, key_file or ()), key_file=key_file) for m in (a, b)
        )
        found = compare_models(
            OpenModel.of(first, precision="float32" if int8 else None),
            OpenModel.of(second, precision="int8" if int8 else None),
            data,
        )
    is_within = all(each.is_within(tolerance) for each in found.outputs.values())
    if as_json:
        print(json.dumps(found.as_json() | {"tolerance": tolerance, "is_within": is_within}))
    else:
        verdict = f"{'within' if is_within else 'not within'} the tolerance of {tolerance:g}"
        print(*map(printable, found.lines()), verdict, sep="\n")
    raise typer.Exit(0 if is_within else 1)


def compare_models(a: OpenModel, b: OpenModel, data: DataOptions) -> Comparison:
    first, second = LocalModel(a, data), LocalModel(b, data)
    if first.takes_text != second.takes_text:
        first, second = (LocalModel(each, data, may_make_up_text=False) for each in (a, b))
    return Comparison.of(first, second, data)


def print_export_comparison(
    exact: onnx.ModelProto,
    quantised: onnx.ModelProto,
    options: ModelOptions,
    data: DataOptions,
    sizes: tuple[int, int],
) -> None:
    """The export stands, whether or not made-up inputs run."""
    try:
        a, b = (OpenModel.of_graph(graph, options) for graph in (exact, quantised))
        found = replace(compare_models(a, b, data), sizes=sizes)
    except ShapeserveError as error:
        if data.data:
            raise
        print(f"its answers were not compared: {printable(str(error))}")
    else:
        print(*map(printable, found.lines()), sep="\n")


def _naming(side: str, answers: Iterator[Tensors]) -> Iterator[Tensors]:
    try:
        yield from answers
    except ShapeserveError as error:
        raise InvalidRequest(f"model {side}: {error}") from error


def _in_step(a: Iterator[Tensors], b: Iterator[Tensors]) -> Iterator[tuple[Tensors, Tensors]]:
    """Each model takes a table's rows in parts of its own size."""
    first: Tensors | None = None
    second: Tensors | None = None
    while (first := first or next(a, None)) and (second := second or next(b, None)):
        count = min(len(next(iter(side.values()))) for side in (first, second))
        yield {n: v[:count] for n, v in first.items()}, {n: v[:count] for n, v in second.items()}
        first, second = (
            {n: v[count:] for n, v in s.items() if len(v) > count} for s in (first, second)
        )
    if first or second or next(b, None):
        raise InvalidRequest("the two models do not find the same rows in the file")


def _findings(found: Difference) -> Iterator[str]:
    if found.mismatch:
        yield f"cannot be compared: {found.mismatch}"
        return
    if found.values != found.choices:
        yield f"largest difference {found.largest:.3g}"
    if found.least_cosine is not None:
        yield f"least cosine {found.least_cosine:.6f}"
    if found.choices:
        yield f"top-1 agreement {found.same_choices:,} of {found.choices:,}"
    if found.nans:
        yield f"{found.nans:,} NaN"
    if found.unequal and found.values != found.choices:
        yield f"{found.unequal:,} unequal infinities"
