"""Which column of a table goes where in a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from shapeserve.errors import (
    InvalidRequest,
    InvalidSettings,
    MissingInput,
    ShapeMismatch,
    listing,
    quote,
    suggest,
)
from shapeserve.graph.columns import ColumnFacts, ColumnUse, Place
from shapeserve.tasks.tables.codes import Codes
from shapeserve.tasks.tables.names import find_columns, is_unnamed
from shapeserve.tasks.tables.table import Column, Table
from shapeserve.tensors.signature import Signature, TensorSpec

ColumnNames: TypeAlias = Sequence[str] | Mapping[str, str | Sequence[str]]
Categories: TypeAlias = Mapping[str, Sequence[str] | Sequence[int] | Literal["codes"]]

NAME_THEM = "name the columns with `columns` in the model's settings file"
_SETTLE_CODES = (
    "under [categories] in the model's settings file, give each its categories in the order of "
    'their codes, or "codes" if the table has those'
)
_PLAIN = ColumnUse()


class Source(NamedTuple):
    """The table's columns that make one input."""

    spec: TensorSpec
    indices: Sequence[int]
    holds_lists: bool = False  # then each cell of its one column is a whole row of the input


class Layout:
    def __init__(
        self,
        signature: Signature,
        facts: ColumnFacts,
        given: ColumnNames | None = None,
        categories: Categories | None = None,
    ) -> None:
        """`given` is `columns` of ID.toml. Raises `InvalidSettings` if a setting does not fit."""
        self._uses = dict(facts.uses)
        self._conflict: str | None = None
        self.inputs = [spec for spec in signature.main_inputs if not spec.optional]
        self._optional = [p for p in signature.inputs.values() if p.optional and _has_rows(p)]
        self.name_them = NAME_THEM
        self.declared = _declared(self.inputs, given) if given else self._from_metadata(facts.names)
        narrow = {p.name: (p.name,) for p in (*self.inputs, *self._optional) if width_of(p) == 1}
        self._names = narrow | self.declared
        # Those that a table needs, in the model's order.
        self.names = [name for spec in self.inputs for name in self._names.get(spec.name, ())]
        self.unnamed = [spec for spec in self.inputs if spec.name not in self._names]
        self.is_named = not self.unnamed
        self.wide_inputs = signature.inputs.keys() - narrow.keys()
        self.has_matrix = any(len(spec.shape.dims or ()) == 2 for spec in self.inputs)
        is_lone = len(self.inputs) == 1 and not self.declared
        self.goes_by_position = is_lone and width_of(self.inputs[0]) != 0
        widths = [len(self._names.get(p.name, ())) or width_of(p) for p in self.inputs]
        self.width = sum(widths) if min(widths, default=0) > 0 else None
        self.settle_codes = _SETTLE_CODES
        self._read_categories(categories or {})

    def _read_categories(self, categories: Categories) -> None:
        places = {
            name: (spec.name, at)
            for spec in self.inputs
            for at, name in enumerate(self._names_of(spec) if categories or self._uses else ())
        }
        self.codes: dict[Place, Codes] = {}
        self._settled = categories.keys()
        for name, listed in categories.items():
            if name not in places:
                hint = suggest(name, places, "columns")
                raise InvalidSettings(f"`categories` names no column {quote(name)}", hint=hint)
            if listed != "codes":
                self.codes[places[name]] = Codes(name, listed)
        self.unsettled = [  # columns whose values may or may not be their codes
            name
            for name, place in places.items()
            if self._uses.get(place, _PLAIN).takes_codes and name not in categories
        ]

    def read_as(self, input: str, takers: Sequence[tuple["Layout", str]]) -> None:
        """For a pipeline. `takers` are the models that take this input, with their names for it."""
        readings = [layout._reading(name) for layout, name in takers]
        names = {layout.declared[name] for layout, name in takers if name in layout.declared}
        uses, _, unsettled = readings[0]
        codes = {
            at: each for (name, at), each in takers[0][0].codes.items() if name == takers[0][1]
        }
        if len(names) > 1 or any(other != readings[0] for other in readings):
            self._conflict = f"its steps read the columns of {input!r} in different ways"
        self._conflict = next((t._conflict for t, _ in takers if t._conflict), self._conflict)
        self._uses |= {(input, at): use for at, use in uses.items()}
        self.codes = {(input, at): each for at, each in codes.items()} | self.codes
        if spec := next((spec for spec in self.inputs if spec.name == input), None):
            named = enumerate(self._names_of(spec) if unsettled else ())
            self.unsettled += [n for at, n in named if at in unsettled and n not in self._settled]

    def _reading(self, input: str) -> tuple[dict[int, ColumnUse], dict[int, object], set[int]]:
        """By position: what the graph does with a column, its codes, and whether it lacks them."""
        spec = next((spec for spec in self.inputs if spec.name == input), None)
        names = self._names_of(spec) if spec and self.unsettled else ()
        return (
            {at: use for (name, at), use in self._uses.items() if name == input},
            {at: codes.categories for (name, at), codes in self.codes.items() if name == input},
            {at for at, name in enumerate(names) if name in self.unsettled},
        )

    def _names_of(self, spec: TensorSpec) -> Sequence[str]:
        """Its columns' names, or else their positions."""
        return self._names.get(spec.name) or [*map(str, range(width_of(spec)))]

    def column(self, spec: TensorSpec, at: int) -> Column:
        return Column(spec.dtype, self._uses.get((spec.name, at), _PLAIN))

    def sources(self, table: Table) -> list[Source]:
        """Raises if the table lacks a column."""
        self.require_rows()
        if self._conflict:
            raise InvalidRequest(
                f"the pipeline takes no table: {self._conflict}", hint="send tensors"
            )
        lists = self._columns_of_lists(table)
        if self.unsettled and len(lists) < len(self.inputs):
            raise InvalidRequest(
                f"the model takes categories' codes in the columns {listing(self.unsettled)}, "
                "and its file does not say which category has which",
                hint=self.settle_codes,
                column=self.unsettled[0],
            )
        specs = [spec for spec in (*self.inputs, *self._optional) if spec.name not in lists]
        wanted = [name for spec in specs for name in self._names.get(spec.name, ())]
        found, sources = find_columns(wanted, table.names), [*lists.values()]
        for spec in specs:
            names = self._names.get(spec.name)
            if names and all(name in found for name in names):
                sources.append(Source(spec, [found[name] for name in names]))
            elif spec.optional:
                continue
            elif table.has_order and (self.goes_by_position or _is_numbered(table.names)):
                return self._by_position(table)
            elif names is None:
                raise self.lacks_names(spec)
            else:
                raise self._missing([name for name in wanted if name not in found], table)
        return sources

    def require_rows(self) -> None:
        if not self.inputs:
            raise InvalidRequest("the model takes no table, since it has no inputs")
        for spec in self.inputs:
            if spec.kind != "tensor" or spec.shape.dims == ():
                raise InvalidRequest(
                    f"the model takes no table, since its input {spec.name!r} has no rows",
                    hint="send tensors",
                    tensor=spec.name,
                )

    def lacks_names(self, spec: TensorSpec) -> MissingInput:
        lists = f"give a column {spec.name!r} with a list in each row"
        return MissingInput(
            f"nothing says which columns make input {spec.name!r}, of shape {spec.shape}",
            hint=f"{self.name_them}, or {lists}" if width_of(spec) else lists,
            tensor=spec.name,
        )

    def _columns_of_lists(self, table: Table) -> dict[str, Source]:
        return {
            spec.name: Source(spec, [at], holds_lists=True)
            for spec in self.inputs
            if width_of(spec) != 1 or len(self.inputs) == 1
            if spec.name in table.names and table.holds_lists(at := table.names.index(spec.name))
        }

    def _by_position(self, table: Table) -> list[Source]:
        indices = [
            at
            for at, name in enumerate(table.names)
            if not is_unnamed(name) and name not in table.index_names
        ]
        if self.width is None and self.goes_by_position:
            return [Source(self.inputs[0], indices)]
        if self.width is None:
            raise self.lacks_names(self.unnamed[0])
        if len(indices) != self.width:
            if self.is_named and not _is_numbered(table.names):
                raise self._missing(self.names, table)
            raise self.wrong_width(len(indices))
        sources = []
        for spec in self.inputs:
            width = len(self._names.get(spec.name, ())) or width_of(spec)
            sources.append(Source(spec, indices[:width]))
            del indices[:width]
        return sources

    def wrong_width(self, got: int) -> ShapeMismatch:
        return ShapeMismatch(
            f"the model takes {self.width} columns by position, and the table has {got}",
            hint="give the table a header" if self.is_named else self.name_them,
            expected=str(self.width),
            got=got,
        )

    def _missing(self, wanted: list[str], table: Table) -> MissingInput:
        optional, needed = {spec.name for spec in self._optional}, set(self.names)
        missing = [name for name in wanted if name not in optional]
        hint = suggest(missing[0], [n for n in table.names if n not in needed], "other columns")
        if not table.has_order:
            hint += "; give null for a value that is missing"
        noun = "column" if len(missing) == 1 else "columns"
        return MissingInput(f"missing {noun} {listing(missing)}", hint=hint, column=missing[0])

    def _from_metadata(self, names: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
        """A file's names that do not fit are not used, and must not keep it from loading."""
        try:
            return _declared(self.inputs, names) if names and len(self.inputs) == 1 else {}
        except InvalidSettings:
            self.name_them = f"the {len(names)} names in its metadata do not fit, so {NAME_THEM}"
            return {}


def width_of(spec: TensorSpec) -> int:
    """How many columns make an input: -1 for any number, and 0 if columns cannot make it."""
    if spec.kind != "tensor":
        return 0
    sizes = (-1, -1) if spec.shape.sizes is None else spec.shape.sizes
    return sizes[1] if len(sizes) == 2 else int(len(sizes) == 1)


def _has_rows(spec: TensorSpec) -> bool:
    return width_of(spec) == 1 and spec.shape[0] < 0


def _is_numbered(names: Sequence[str]) -> bool:
    """As pandas names the columns of a frame that was given none."""
    return bool(names) and all(name == str(at) for at, name in enumerate(names))


def _declared(inputs: Sequence[TensorSpec], given: ColumnNames) -> dict[str, tuple[str, ...]]:
    specs = {spec.name: spec for spec in inputs}
    if not isinstance(given, Mapping):
        if len(inputs) != 1:
            raise InvalidSettings(
                f"say which of the inputs {listing(specs)} the columns are for",
                hint="write a [columns] table with the input's name as a key",
            )
        given = {inputs[0].name: given}
    declared = {}
    for name, listed in given.items():
        if name not in specs:
            hint = suggest(name, specs, "inputs")
            raise InvalidSettings(f"`columns` names the unknown input {quote(name)}", hint=hint)
        declared[name] = names = (listed,) if isinstance(listed, str) else tuple(listed)
        if not names or width_of(specs[name]) not in (len(names), -1):
            raise InvalidSettings(
                f"`columns` has {len(names)} names for input {name!r}, of shape {specs[name].shape}"
            )
        if len(set(names)) < len(names):
            raise InvalidSettings(f"`columns` has a name twice for input {name!r}")
    return declared
