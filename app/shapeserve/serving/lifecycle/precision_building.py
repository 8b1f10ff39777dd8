"""Give a model the precision that its settings ask for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from shapeserve.errors import InferenceFailed, InvalidSettings
from shapeserve.runtime.batching.safety import Verdict
from shapeserve.runtime.precision import in_int8, require_gain
from shapeserve.runtime.program import Program, start_engine
from shapeserve.runtime.samples import made_up_feeds
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.served_model import WatchedFiles
from shapeserve.serving.lifecycle.text_building import build_text
from shapeserve.tasks.text.building import pooled_graph
from shapeserve.tasks.text.model import TextModel
from shapeserve.tasks.text.sentences import sample_texts
from shapeserve.tasks.text.tokenizer import Limit
from shapeserve.tensors.signature import Tensors

_BATCHES = 8

# The program in int8, how it and the first answer each sample, the samples' count, and their name.
_Trial = tuple[Program, list[Callable[[int], Tensors]], int, str]


def with_precision(
    program: Program, spec: LoadSpec, labels: dict[str, tuple[str, ...]], watched: WatchedFiles
) -> Program:
    """A third of the samples set the scales, and the others measure the error."""
    if spec.settings.precision != "int8" or program.int8 is not None:
        return program
    # On one thread a run's own CPU time can be read, which other work on the machine leaves alone.
    single = replace(program.origin.context, threads=1)
    exact = replace(program, origin=replace(program.origin, context=single)).restarted()
    text, _ = build_text(exact, spec, Verdict(False, ""), labels, watched, None)
    try:
        rough, runs, count, samples = _on_sentences(exact, text) if text else _on_tensors(exact)
    except InferenceFailed as error:
        raise InvalidSettings(
            f"int8 cannot be checked, since no made-up input ran: {error}"
        ) from None
    measured = require_gain(runs, count, samples, spec.settings.precision_tolerance)
    assert rough.int8 is not None
    return replace(program, int8=replace(rough.int8, measured=measured)).restarted()


def _on_sentences(program: Program, text: TextModel) -> _Trial:
    tokenizer, exact = text.tokenizer, text.program
    texts = sample_texts(exact.description.task)
    tokens = [e.tokens for e in tokenizer.encode(texts, tokenizer.prompt(None), Limit(True), "", 0)]
    samples = [{name: exact.feeds([each])[name] for name in exact.inputs} for each in tokens[2::3]]
    del tokens[2::3]
    rough = in_int8(program, samples)
    engine = start_engine(pooled_graph(rough, exact), program.origin.context)
    runs: list[Callable[[int], Tensors]] = [
        partial(lambda each, at: {"": each.run([tokens[at]])}, each)
        for each in (exact, replace(exact, engine=engine))
    ]
    return rough, runs, len(tokens), "sentences"


def _on_tensors(program: Program) -> _Trial:
    sample, rng = program.find_sample().require(), np.random.default_rng(0)
    feeds = [made_up_feeds(program.engine, program.signature, sample, rng) for _ in range(_BATCHES)]
    rough, feeds = in_int8(program, feeds[: _BATCHES // 3]), feeds[_BATCHES // 3 :]
    outputs = [*program.signature.outputs]
    runs: list[Callable[[int], Tensors]] = [
        partial(lambda each, at: each.execute(feeds[at], outputs), each)
        for each in (program, rough)
    ]
    return rough, runs, len(feeds), "made-up inputs"
