"""`shapeserve profile`."""

import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

from shapeserve.cli.logs import printable
from shapeserve.cli.measuring.data import DataOptions
from shapeserve.cli.measuring.local import LocalModel, rows_of
from shapeserve.cli.options import ModelOptions, with_options
from shapeserve.cli.scorers import OpenModel
from shapeserve.engine.trace import NodeTime
from shapeserve.errors import InferenceFailed, InvalidRequest, ShapeMismatch
from shapeserve.runtime.program import start_engine

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SECONDS_A_SIZE, _LONGEST_RUN_SECONDS, _MAX_BATCH_BYTES = 0.2, 1.0, 64 << 20
_SHOWN = 10
_SENTENCE_TOKENS = 32


@with_options(ModelOptions, DataOptions)
def profile(
    options: ModelOptions,
    data: DataOptions,
    threads: Annotated[int, typer.Option(help="For each run.", min=1)] = 1,
    int8: Annotated[bool, typer.Option("--int8", help='Run with precision = "int8".')] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every node.")] = False,
) -> None:
    """Show where a model's time goes: by stage, by operator and node, and by batch size."""
    opened = OpenModel.of(options, threads=threads, precision="int8" if int8 else None)
    model = LocalModel(opened, data)
    is_made_up = data.kind == "made-up"
    for _ in model.answers(
        made_up := model.made_up() if is_made_up and not model.takes_text else []
    ):
        pass
    model.time_again(made_up)
    if not model.rows:
        raise InvalidRequest(f"{str(data.data)!r} has no rows")
    stages, nodes = asdict(model.times), _node_times(model)
    report = {
        "data": data.name(is_text=model.takes_text),
        "rows": stages.pop("rows"),
        "threads": threads,
        "stage_seconds": stages,
        "operators": _shares(nodes, lambda each: each.operator),
        "nodes": _shares(nodes, lambda each: f"{each.node} ({each.operator})"),
        "rows_per_second": dict(_throughput(model)),
        "why_unbatched": None if opened.batching.enabled else opened.batching.reason,
    }
    print(json.dumps(report) if as_json else "\n".join(map(printable, _lines(report))))


def _node_times(model: LocalModel) -> list[NodeTime]:
    """Of the optimised graph, from runs of their own, since tracing slows each node."""
    program = model.model.program
    graph = model.text.graph(program) if model.text else program.graph()
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(graph, program.origin.context, trace_in=Path(folder))
        outputs = [output.name for output in engine.outputs]
        for feeds in model.first_feeds * 3:
            engine.run(feeds, outputs)
        times = engine.end_trace()
    return times[len(times) // 3 :]  # the first runs are slow


def _shares(times: list[NodeTime], key: Callable[[NodeTime], str]) -> dict[str, float]:
    totals = Counter[str]()
    for each in times:
        totals[key(each)] += round(each.seconds * 1e6)
    return {name: total / (totals.total() or 1) for name, total in totals.most_common()}


def _throughput(model: LocalModel) -> Iterator[tuple[int, float]]:
    """With copies of the first row; for text, of a made-up sentence."""
    program, first, text = model.model.program, model.first_feeds[0], model.text
    outputs, axes = [*program.signature.outputs], model.model.batching.axes
    is_batched = model.model.batching.enabled and not (text and text.program.merging == "alone")
    for size in _BATCH_SIZES if is_batched else _BATCH_SIZES[:1]:
        rows = size
        if text:
            tokens = text.tokenizer.sample(
                min(_SENTENCE_TOKENS, text.program.description.max_tokens)
            )
            seconds = _seconds(partial(text.program.run, [tokens] * size))
        elif not is_batched:
            rows, seconds = rows_of(first, axes), _seconds(partial(program.execute, first, outputs))
        else:
            row = {name: value.take([0], axes.get(name, 0)) for name, value in first.items()}
            if size * sum(value.nbytes for value in row.values()) > _MAX_BATCH_BYTES:
                return
            feeds = {name: np.repeat(value, size, axes.get(name, 0)) for name, value in row.items()}
            try:
                program.signature.check(feeds)
                seconds = _seconds(partial(program.execute, feeds, outputs))
            except (ShapeMismatch, InferenceFailed):  # the model does not take that many
                continue
        yield rows, rows / seconds
        if seconds > _LONGEST_RUN_SECONDS:
            return


def _seconds(run: Callable[[], object]) -> float:
    """The quickest of at least two runs."""
    least, end, count = math.inf, perf_counter() + _SECONDS_A_SIZE, 0
    while (started := perf_counter()) < end or count < 2:
        run()
        least, count = min(least, perf_counter() - started), count + 1
    return least


def _lines(report: dict[str, Any]) -> Iterator[str]:
    rows, stages = report["rows"], report["stage_seconds"]
    yield f"{rows:,} {'row' if rows == 1 else 'rows'} of {report['data']}"
    yield from ("", "Time for a row, by stage")
    for stage, seconds in stages.items():
        yield f"  {seconds / sum(stages.values()):6.1%}  {stage}, {1000 * seconds / rows:.3g} ms"
    for title, shares in ("operator", report["operators"]), ("node", report["nodes"]):
        yield from ("", f"The run, by {title}")
        yield from (f"  {share:6.1%}  {name}" for name, share in [*shares.items()][:_SHOWN])
    yield from ("", "Rows a second, by batch size")
    yield from (f"  {size:6}  {rate:,.1f}" for size, rate in report["rows_per_second"].items())
    if why := report["why_unbatched"]:
        yield f"  It is not batched: {why}"
