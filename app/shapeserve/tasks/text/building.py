"""Make the graph that answers texts, and show that it answers as the model's own does."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from shapeserve.engine import Engine
from shapeserve.errors import InferenceFailed, InvalidModel, InvalidSettings
from shapeserve.formats.onnx_file import OnnxFile
from shapeserve.graph.packing import pack_tokens
from shapeserve.graph.symbolic import Tracer
from shapeserve.runtime.batching.safety import Verdict
from shapeserve.runtime.context import Context
from shapeserve.runtime.program import Program, start_engine
from shapeserve.tasks.text.description import MASK, Description
from shapeserve.tasks.text.head import RESULT, add_head, head_alone
from shapeserve.tasks.text.program import MAX_PADDED_LENGTH, Merging, TextProgram, Tokens
from shapeserve.tensors.dtypes import Array

# Odd and even, since that matters to strides and windows.
_SHORT_LENGTHS = (3, 8, 13)
_SHARE_OF_TOLERANCE = 0.25  # since the check has few samples


def build_text_program(
    program: Program,
    description: Description,
    batching: Verdict,
    sample: Callable[[int], Tokens],
    save_in: Path | None,
) -> TextProgram:
    """The quickest way to run that passes the check. `sample` makes up a text of some length."""
    inputs = {spec.name: spec.dtype.numpy for spec in program.signature.main_inputs}
    plain = TextProgram(description, inputs, "alone", False, program.engine)
    longest = min(description.max_tokens, MAX_PADDED_LENGTH)
    texts = [sample(min(length, longest)) for length in (*_SHORT_LENGTHS, longest)]
    expected = _answer_alone(plain, texts)
    plain = replace(plain, description=replace(description, width=expected.shape[1]))

    may_merge = batching.on_axis_0 and batching.every_shape
    may_pad = may_merge and MASK in inputs and not description.fixed_length
    sides: tuple[Merging, ...] = ("right", "left") if may_pad else ()
    start = partial(_start, context=program.origin.context, save_in=save_in)
    if sides and (graph := packed_graph(program, plain)):
        with suppress(InvalidModel):
            packed = replace(plain, is_packed=True, engine=start(graph))
            if found := _first_right(packed, sides, texts, expected):
                return found
    plain = replace(plain, engine=start(pooled_graph(program, plain)))
    ways: tuple[Merging, ...] = (*sides, "equal") if may_merge else ()
    return _first_right(plain, ways, texts, expected) or plain


def pooled_graph(program: Program, text: TextProgram) -> OnnxFile:
    file = program.graph()
    add_head(file.model, text.description)
    return file


def packed_graph(program: Program, text: TextProgram) -> OnnxFile | None:
    file, most = pooled_graph(program, text), text.description.max_tokens
    tracer = Tracer(file.model, file.data_dir)
    shapes = (3, min(7, most)), (5, max(most - 1, 1)), (2, most)
    return file if pack_tokens(file.model, tracer, text.inputs, shapes) else None


def _start(graph: OnnxFile, context: Context, save_in: Path | None) -> Engine:
    """From its saved form if it has one, since that is what the workers will run."""
    if save_in is not None:
        shutil.rmtree(save_in, ignore_errors=True)  # an engine may map what is there
        with suppress(InvalidModel, OSError):
            save_in.mkdir()
            engine = start_engine(graph, context, save_in)
            return start_engine(engine.saved, context) if engine.saved else engine
        shutil.rmtree(save_in, ignore_errors=True)
    return start_engine(graph, context)


def _answer_alone(plain: TextProgram, texts: list[Tokens]) -> Array:
    """From the model's own graph, one text at a time."""
    described, rows = plain.description, []
    head = Engine(head_alone(described))
    for text in texts:
        feeds = plain.feeds([text])
        own = {name: feeds.pop(name) for name in plain.inputs}
        try:
            [output] = plain.engine.run(own, [described.output])
            wanted = (1, next(iter(own.values())).shape[1]) if described.pooling else (1,)
            if output.shape[:-1] != wanted:
                what = "token" if described.pooling else "text"
                raise InvalidSettings(
                    f"output {described.output!r} has not one row for each {what}"
                )
            rows += head.run(feeds | {described.output: output.astype(np.float32)}, [RESULT])
        except InferenceFailed as error:
            raise InvalidSettings(f"a text of {text.shape[1]} tokens cannot run: {error}") from None
    return np.concatenate(rows)


def _first_right(
    text: TextProgram, ways: tuple[Merging, ...], texts: list[Tokens], expected: Array
) -> TextProgram | None:
    """The last of the `texts` is the long one."""
    tolerance = _SHARE_OF_TOLERANCE * text.engine.tolerance * max(1.0, np.abs(expected).max())
    for way in ways:
        tried, batches = (
            replace(text, merging=way),
            [[1, 1]] if way == "equal" else [[0, 1, 2], [2, 3]],
        )
        with suppress(InferenceFailed):
            errors = (tried.run([texts[at] for at in batch]) - expected[batch] for batch in batches)
            if all(np.abs(error).max() <= tolerance for error in errors):
                return tried
    return None
