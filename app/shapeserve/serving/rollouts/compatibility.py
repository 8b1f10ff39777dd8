"""Find what would break the callers of one version if another answered them."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice, zip_longest

import numpy as np

from shapeserve.errors import (
    BreakingChange,
    InvalidSettings,
    ShapeserveError,
    listing,
    quote,
)
from shapeserve.graph.inputs.values import id_counts
from shapeserve.runtime.samples import Sample, candidates, time_limit
from shapeserve.serving.lifecycle.entry import ModelEntry
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.served_model import LoadedModel, ServedModel, Summary
from shapeserve.tensors.dtypes import DType, widen
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec

_SECONDS = 20.0  # for all the runs
_ROWS, _OTHER_SAMPLES = 3, 3
_LONG, _LONG_ELEMENTS = 512, 1 << 16  # a sequence's length, which is too much for a photo's sides
_MOST_LISTED = 20


def require_compatible(old: LoadedModel, new: LoadedModel) -> None:
    """Blocks, since it runs both."""
    was, now = old.summary.signature, new.summary.signature
    found = [*_inputs(was, now), *_outputs(was, now)]
    found = found or [*_values(old, new), *islice(_runs(old, new), 1)]
    found += [*_names(old, new), *_text(old.summary, new.summary)]
    found += [*_photos(old.summary, new.summary), *_hooks(old, new)]
    _refuse("that version would break callers of the one that serves", found)


async def require_pipelines_fit(
    manager: ModelManager,
    old: ServedModel,
    new: Summary,
    *,
    is_next: bool,
    for_callers: bool = True,
) -> None:
    """`new` is of the next version, or else of `old` once it is resized."""
    found = []
    for entry in [entry for entry in manager.pipelines if entry.uses(old.id)]:
        try:
            pipeline = await entry.version(None)
        except ShapeserveError:
            continue  # it is broken already
        try:
            was, now = (
                pipeline.signature,
                pipeline.summary_with(old, new, is_next=is_next).signature,
            )
            differences = (
                [*_inputs(was, now), *_outputs(was, now)] if is_next and for_callers else []
            )
        except InvalidSettings as error:
            differences = [str(error)]
        found += [f"in pipeline {pipeline.id!r}, {difference}" for difference in differences]
    _refuse("that would break a pipeline", found)


async def require_pipelines_spared(manager: ModelManager, entry: ModelEntry, number: int) -> None:
    """For the deletion of one version."""
    id, serving = entry.plan.id, [each for each in manager.pipelines if each.is_serving]
    pinning = [p for p in serving if any((s.model, s.pinned) == (id, str(number)) for s in p.steps)]
    _refuse("that would break a pipeline", [f"{p.plan.id!r} runs that version" for p in pinning])
    earlier = entry.plan.default_without(number)
    if number == entry.plan.default and earlier and any(each.uses(id) for each in serving):
        try:
            old, new = await entry.version(None), await entry.version(str(earlier))
        except ShapeserveError:
            return  # a rollback is the way out of a version that does not load
        await require_pipelines_fit(manager, old, new.summary, is_next=True, for_callers=False)


def _refuse(what: str, found: list[str]) -> None:
    if found := [*dict.fromkeys(found)][:_MOST_LISTED]:
        hint = "if the callers are ready for it, add force=true"
        raise BreakingChange(f"{what}: {'; '.join(found)}", hint=hint, differences=found)


def _inputs(old: Signature, new: Signature) -> Iterator[str]:
    # Some exports list their weights as inputs with a default, under names that change each time.
    lists_weights = any(p.has_default and (p.shape.rank or 0) > 1 for p in old.inputs.values())
    # A lone input may be sent as raw bytes, which a wider type would misread.
    holds = _holds if len(old.main_inputs) > 1 else operator.eq
    for was in old.main_inputs if lists_weights else old.inputs.values():
        if (now := new.inputs.get(was.name)) is None:
            yield f"input {was.name!r} is gone"
        elif now.kind != was.kind or not holds(now.dtype, was.dtype):
            yield f"input {was.name!r} takes {_type(now)}, and took {_type(was)}"
        elif now.kind == "tensor" and not _covers(now.shape, was.shape):
            yield f"input {was.name!r} takes the shape {now.shape}, and took {was.shape}"
    for now in new.inputs.values():
        before = old.inputs.get(now.name)
        if not now.optional and (before is None or before.optional):
            yield f"input {now.name!r} is now required"
    for places in new.named_dims().values():
        known = [(name, axis) for name, axis in places if axis < _rank(old, name)]
        for first, second in combinations(known, 2):
            a, b = old.dim(*first), old.dim(*second)
            if not ((a.name and a.name == b.name) or (a.is_fixed and a.size == b.size)):
                yield "axis {1} of {0!r} and axis {3} of {2!r} must now be equal".format(
                    *first, *second
                )
                break


def _outputs(old: Signature, new: Signature) -> Iterator[str]:
    for was in old.outputs.values():
        if (now := new.outputs.get(was.name)) is None:
            yield f"output {was.name!r} is gone"
        elif _type(now) != _type(was):
            yield f"output {was.name!r} is {_type(now)}, and was {_type(was)}"
        elif not _may_equal(now.shape.sizes, was.shape.sizes):
            yield f"output {was.name!r} has the shape {now.shape}, and had {was.shape}"
    if all(map(_may_have_rows, old.outputs.values())):
        for now in new.outputs.values():
            if now.name not in old.outputs and not _may_have_rows(now):
                yield f"the new output {now.name!r} has no rows, which records and instances need"


def _values(old: LoadedModel, new: LoadedModel) -> Iterator[str]:
    """Ids and categories that only the old one takes."""
    was, now = old.program.origin, new.program.origin
    taken = id_counts(was.lookups)
    for name, count in id_counts(now.lookups).items():
        if count < taken.get(name, 0):
            yield f"input {name!r} takes ids below {count}, and took those below {taken[name]}"
    layouts = [
        m.spec.settings.layout(m.program.signature, m.program.origin.columns) for m in (old, new)
    ]
    if layouts[1].unsettled and not layouts[0].unsettled:
        yield f"it takes no table until [categories] has {listing(layouts[1].unsettled)}"
    for place, use in now.columns.uses.items():
        if use.refuses_unknown and (before := was.columns.uses.get(place)):
            if lost := sorted(before.categories - use.categories):
                yield f"input {place[0]!r} no longer takes {listing(lost)}"
            elif before.categories and not before.refuses_unknown:
                yield f"input {place[0]!r} no longer takes categories that it does not know"


def _runs(old: LoadedModel, new: LoadedModel) -> Iterator[str]:
    """An export may call a size free, and work only at the one that it was traced with."""
    signature, whole = old.summary.signature, old.program.signature.main_inputs
    others = candidates(old.program.origin.tracer, whole, _ROWS, uneven=True)
    samples: list[Sample] = [old.example, *islice(others, _OTHER_SAMPLES)]
    long = next(candidates(old.program.origin.tracer, whole, sizes=[_LONG]))
    if long.elements <= _LONG_ELEMENTS:
        samples.append(long)
    names = [*signature.outputs]
    with time_limit(_SECONDS) as control:
        for sample in samples:
            with suppress(ShapeserveError):  # of the old one, which then says nothing of the new
                feeds = {n: v for n, v in sample.small_feeds().items() if n in signature.inputs}
                before = old.program.execute(_with_state(old, feeds), names, control)
                shapes = {name: list(shape) for name, shape in sample.shapes.items()}
                try:
                    converted = _with_state(new, new.summary.signature.convert(feeds))
                    after = new.program.execute(converted, names, control)
                except ShapeserveError as error:
                    if control.stopped:
                        return
                    yield f"it fails on inputs of the shapes {quote(shapes)}: {error}"
                else:
                    yield from _results(signature, before, after)


def _with_state(model: LoadedModel, feeds: Tensors) -> Tensors:
    return model.summary.state.first_feeds(feeds) if model.summary.state else feeds


def _results(signature: Signature, before: Tensors, after: Tensors) -> Iterator[str]:
    inputs_dims = {dim.name for p in signature.main_inputs for dim in p.shape.dims or ()} - {None}
    for name, was in before.items():
        if not (isinstance(was, np.ndarray) and isinstance(now := after[name], np.ndarray)):
            continue
        # A free size may follow from the values, as a detector's count of boxes does.
        dims = signature.outputs[name].shape.dims or (Dim(),) * was.ndim
        sizes = [
            size
            if dim.name in inputs_dims or (axis, size, dim.name) == (0, _ROWS, None)
            else dim.size
            for axis, (dim, size) in enumerate(zip(dims, was.shape, strict=False))
        ]
        if not _may_equal(now.shape, sizes):
            yield f"output {name!r} has the shape {[*now.shape]}, where it had {[*was.shape]}"
        elif signature.outputs[name].dtype.kind == "float" and (
            np.isfinite(widen(was)).all() and not np.isfinite(numbers := widen(now)).all()
        ):
            what = "NaN" if np.isnan(numbers).any() else "infinite"
            yield f"output {name!r} is {what} for inputs that gave numbers"


def _names(old: LoadedModel, new: LoadedModel) -> Iterator[str]:
    was, now = (model.program.signature.labels(model.summary.labels) for model in (old, new))
    for name, labels in was.items():
        if name in new.program.signature.outputs:
            yield from _changed(f"the labels of output {name!r}", labels, now.get(name))
    for name, columns in old.summary.columns.items():
        if name in new.program.signature.inputs:
            yield from _changed(f"the columns of {name!r}", columns, new.summary.columns.get(name))


def _text(old: Summary, new: Summary) -> Iterator[str]:
    if (was := old.text) is None:
        return
    if (now := new.text) is None:
        yield f"it takes no text ({new.why_no_text or 'it has no tokenizer, or takes no tokens'})"
        return
    if not now.serves(was.task):
        yield f"its task is {now.task}, and was {was.task}"
    elif was.task == "classify":
        yield from _changed("its labels", was.labels, now.labels)
        if now.activation != was.activation:
            yield f"its scores come from {now.activation}, and came from {was.activation}"
    elif was.task == "embed":
        widths = [min(each.width, each.dimensions or each.width) for each in (was, now)]
        if widths[0] != widths[1]:
            yield f"its vectors have {widths[1]} dimensions, and had {widths[0]}"
        if was.normalizes and not now.normalizes:
            yield "its vectors are no longer normalised"
    if now.max_tokens < was.max_tokens:
        yield f"it takes {now.max_tokens} tokens, and took {was.max_tokens}"
    if lost := [name for name, text in was.prompts.items() if text and name not in now.prompts]:
        yield f"it lacks the prompts {listing(lost)}"


def _photos(old: Summary, new: Summary) -> Iterator[str]:
    if old.image and not new.image:
        yield f"it takes no photos ({new.why_no_image or 'nothing describes its preprocessing'})"
    elif old.image and new.image and (was := old.image.classifier):
        if now := new.image.classifier:
            yield from _changed("its labels", was.labels, now.labels)
        else:
            yield f"it does not classify photos ({new.image.why_no_labels})"


def _hooks(old: LoadedModel, new: LoadedModel) -> Iterator[str]:
    """They are callers like any other, but cannot ask for only the outputs that they know."""
    added = [n for n in new.summary.signature.outputs if n not in old.summary.signature.outputs]
    if added and old.hooks and old.hooks.postprocess:
        yield f"its postprocess hook would also get the outputs {listing(added)}"


def _changed(what: str, was: Sequence[object], now: Sequence[object] | None) -> Iterator[str]:
    for at, (before, after) in enumerate(zip_longest(was, now or ())):
        if before != after:
            shown = ["nothing" if each is None else quote(each) for each in (after, before)]
            yield f"{what} have {shown[0]} at position {at}, and had {shown[1]}"
            return


def _may_have_rows(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and (spec.shape.sizes is None or spec.shape.sizes[:1] == (-1,))


def _holds(wider: DType, dtype: DType) -> bool:
    return wider == dtype or (wider.kind == dtype.kind and np.can_cast(dtype.numpy, wider.numpy))


def _covers(wider: Shape, shape: Shape) -> bool:
    if wider.dims is None or shape.dims is None or wider.rank != shape.rank:
        return wider.dims is None
    shared = ((dim, dim.intersect(wide)) for wide, dim in zip(wider.dims, shape.dims, strict=True))
    return all(both and (both.low, both.high) == (dim.low, dim.high) for dim, both in shared)


def _may_equal(a: Sequence[int] | None, b: Sequence[int] | None) -> bool:
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(x == y or min(x, y) < 0 for x, y in zip(a, b, strict=True))


def _rank(signature: Signature, name: str) -> int:
    spec = signature.inputs.get(name)
    return (spec.shape.rank or 0) if spec and spec.kind == "tensor" else 0


def _type(spec: TensorSpec) -> str:
    return str(spec.dtype) if spec.kind == "tensor" else f"a {spec.kind} of {spec.dtype}"
