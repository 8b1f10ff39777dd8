"""Compare two traces of one graph. Tensors and steps are those of the old trace."""

import math
from collections.abc import Iterator
from contextlib import suppress

from shapeserve.graph.symbolic import Step, Tensor, Trace, Undecided
from shapeserve.graph.symbolic.shape_rules import reduced_axes
from shapeserve.graph.symbolic.value_rules import SAME_ELEMENTS

_SUMS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_POSITIONS = ("ArgMax", "ArgMin")
_KEEPS_GROWING = (*SAME_ELEMENTS, "Add", "Gather", "Slice", "Sqrt", "Sub", "Transpose")


def is_fraction(number: int, size: int) -> bool:
    """Whether `number` is `size // k` for a small k. A 2 counts only on a short axis."""
    fractions = {size // parts for parts in range(1, 9)} | {-(-size // 2)}
    return number in fractions and (number > 2 or (number == 2 and size < 10))


class Comparison:
    def __init__(self, old: Trace, new: Trace) -> None:
        self._new: dict[Tensor | None, Tensor] = {t: new.inputs[n] for n, t in old.inputs.items()}
        self._inputs = inputs = old.inputs.values()
        self.input_sizes = frozenset[int]().union(*map(self._sizes_of, inputs))
        self.grows_from_one = any(1 in self.changed(tensor).values() for tensor in inputs)
        self.resized_axes = max((len(self.changed(tensor)) for tensor in inputs), default=0)
        # For each tensor that depends on an input, the changed sizes upstream of it.
        self._sizes: dict[Tensor | None, frozenset[int]] = dict.fromkeys(inputs, self.input_sizes)
        # Sums and positions along a changed axis, whose values grow with its size.
        self.growing: set[Tensor | None] = set()
        self.convolved: set[Tensor | None] = set()
        self.producers: dict[Tensor | None, Step] = {}
        self._readers: dict[Tensor | None, list[Step]] = {}
        new_steps = {id(step.node): step for step in new.steps}
        for step in old.steps:
            if (new_step := new_steps.get(id(step.node))) is not None:
                self._new.update(zip(step.outputs, new_step.outputs, strict=False))
            self._follow(step)
        self.kept_sizes = {
            size
            for tensor in self._sizes
            if tensor and self._new.get(tensor, Tensor()).shape
            for axis, size in enumerate(tensor.shape or ())
            if isinstance(size, int) and size > 1 and axis not in self.changed(tensor)
        }

    def changed(self, tensor: Tensor | None) -> dict[int, int]:
        """The old size of each axis that is known to differ."""
        old, new = tensor.shape if tensor else None, self._new.get(tensor, Tensor()).shape
        pairs = enumerate(zip(old or (), new or (), strict=False))
        return {i: a for i, (a, b) in pairs if isinstance(a, int) and isinstance(b, int) and a != b}

    def knows_shapes(self, step: Step) -> bool:
        tensors = (step.inputs[0], step.outputs[0]) if step.outputs else (None,)
        return all(t and None not in (t.shape, self._new.get(t, t).shape) for t in tensors) and (
            step.outputs[0] in self._new
        )

    def is_constant(self, tensor: Tensor | None, at: int | None = None) -> bool:
        """Whether it depends on no input, or its element `at` is the same in both traces."""
        if tensor is None or tensor not in self._sizes:
            return tensor is not None
        old, new = tensor.value, self._new.get(tensor, Tensor()).value
        return at is not None and old is not None and new is not None and old[at] == new[at]

    def sizes_before(self, step: Step) -> frozenset[int]:
        """The changed sizes that an exporter had seen when it reached this node."""
        return frozenset[int]().union(*(self._sizes.get(tensor, ()) for tensor in step.inputs))

    def sources(self, tensor: Tensor, name: str = "") -> list[tuple[str, Tensor]]:
        """The tensors in the file that a constant is computed from, with their names."""
        found, waiting = [], [(name, tensor)]
        seen = {tensor}
        while waiting and self.is_constant(tensor):
            if (step := self.producers.get((last := waiting.pop())[1])) is None:
                found.append(last)
                continue
            for read, source in zip(step.node.inputs, step.inputs, strict=False):
                if source and source not in seen:
                    seen.add(source)
                    waiting.append((read, source))
        return found

    def readers(self, step: Step) -> Iterator[Step]:
        """The steps that read its first result, looking through any Transpose."""
        for reader in self._readers.get(step.outputs[0], ()) if step.outputs else ():
            yield from self.readers(reader) if reader.node.op == "Transpose" else [reader]

    def _follow(self, step: Step) -> None:
        op, outputs = step.node.op, step.outputs
        self.producers.update(dict.fromkeys(outputs, step))
        for tensor in step.inputs:
            self._readers.setdefault(tensor, []).append(step)
        if self._sizes.keys().isdisjoint(step.inputs):
            return
        before = self.sizes_before(step)
        self._sizes.update({tensor: before | self._sizes_of(tensor) for tensor in outputs})
        if "Conv" in op or not self.convolved.isdisjoint(step.inputs):
            self.convolved.update(outputs)
        with suppress(Undecided, LookupError):
            self.growing.update(self._growing_outputs(step))

    def _growing_outputs(self, step: Step) -> list[Tensor]:
        op, changed = step.node.op, self.changed(step.inputs[0])
        if op == "TopK":
            return step.outputs[1:] if step.axis(-1) in changed else []
        if op in (*_SUMS, *_POSITIONS):
            grows = not changed.keys().isdisjoint(reduced_axes(step))
        elif op == "CumSum":
            grows = step.value(1).item() % len(step.shape()) in changed
        elif op in ("Gemm", "MatMul"):
            summed = 0 if step.attribute("transA") else len(step.shape()) - 1
            grows = summed in changed and not any(map(self._sums_to_one, step.inputs))
        else:
            grows = op in _KEEPS_GROWING and not self.growing.isdisjoint(step.inputs)
        return step.outputs if grows else []

    def _sums_to_one(self, tensor: Tensor | None) -> bool:
        """Whether these are softmax weights, as in attention, which make a product a mean."""
        if (producer := self.producers.get(tensor)) is None:
            return False
        if producer.node.op in (*SAME_ELEMENTS, "Dropout", "Transpose", "Where"):
            return any(map(self._sums_to_one, producer.inputs))
        return producer.node.op == "Softmax"

    def follows_an_input(self, tensor: Tensor, axis: int) -> bool:
        """Whether that axis is as long as one of an input's, at both the old and the new size."""

        def sizes(tensor: Tensor) -> dict[int, object]:
            new = self._new.get(tensor, tensor).shape or ()
            return {at: (old, new[at]) for at, old in self.changed(tensor).items()}

        return any(sizes(tensor).get(axis) in sizes(each).values() for each in self._inputs)

    def _sizes_of(self, tensor: Tensor) -> frozenset[int]:
        """The changed sizes, and the counts of elements that have them as a factor."""
        if not (changed := self.changed(tensor)):
            return frozenset()
        shape = [size if isinstance(size, int) else 1 for size in tensor.shape or ()]
        counts = [math.prod(shape[start:]) for start in range(min(changed) + 1)]
        sizes = (*changed.values(), math.prod(changed.values()), *counts)
        return frozenset(size for size in sizes if size > 1)
