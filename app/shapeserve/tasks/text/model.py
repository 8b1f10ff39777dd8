"""A model's text side: all that turns its texts into results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from shapeserve.engine.saved import SavedGraph
from shapeserve.errors import InvalidSettings
from shapeserve.formats.onnx_file import OnnxFile
from shapeserve.runtime.batching.safety import Verdict
from shapeserve.runtime.context import Context
from shapeserve.runtime.program import Program, start_engine
from shapeserve.tasks.files import TaskFiles
from shapeserve.tasks.text.building import build_text_program, packed_graph, pooled_graph
from shapeserve.tasks.text.description import IDS, describe, with_width
from shapeserve.tasks.text.files import TOKENIZER_FILE
from shapeserve.tasks.text.options import TextOptions
from shapeserve.tasks.text.program import TextProgram
from shapeserve.tasks.text.tokenizer import Tokenizer, read_tokenizer

_BYTES_PER_COMPRESSED_BYTE = 20  # of a tokenizer, once it is compiled


@dataclass(frozen=True)
class TextModel:
    """A prepared copy stores it without its engines and its tokenizer, and `opened` adds them."""

    program: TextProgram
    tokenizer: Tokenizer
    tokenizer_source: bytes
    saved_domains: tuple[str, ...] | None  # of its saved graph, if it has one
    latency_program: TextProgram | None = None  # the same, on more threads

    @classmethod
    def build(
        cls,
        program: Program,
        files: TaskFiles,
        options: TextOptions,
        batching: Verdict,
        labels: Mapping[str, tuple[str, ...]],
        save_in: Path | None,
    ) -> "TextModel":
        """`labels` are by output. Raises `InvalidSettings` with why this model takes no text."""
        source = read_tokenizer(files)
        # A resize that only narrows the inputs leaves the engine as it was.
        taken = program.origin.exported.with_shapes(program.variant.edit.shapes)
        if program.variant.edit.batched:
            taken = program.signature
        tables = {lookup.input: lookup.rows for lookup in program.origin.lookups}
        description = describe(files, options, taken, tables)
        description = replace(
            description, labels=labels.get(description.output, description.labels)
        )
        tokenizer = Tokenizer(source, description)
        if tokenizer.vocabulary_size > tables.get(IDS, tokenizer.vocabulary_size):
            raise InvalidSettings(
                f"{TOKENIZER_FILE} has {tokenizer.vocabulary_size} tokens and the graph "
                f"{tables[IDS]}, so they are of different models"
            )
        built = build_text_program(program, description, batching, tokenizer.sample, save_in)
        description = with_width(description, built.description.width, options)
        saved = built.engine.saved
        return cls(
            replace(built, description=description),
            tokenizer,
            source,
            saved.domains if saved else None,
        )

    def private_bytes(self, model_bytes: int) -> int:
        """What it adds to a worker's memory."""
        tokenizer = _BYTES_PER_COMPRESSED_BYTE * len(self.tokenizer_source)
        return tokenizer + (model_bytes if self.saved_domains is None else 0)

    def graph(self, program: Program) -> OnnxFile:
        """A fresh copy of the one that answers texts."""
        text = self.program
        return (text.is_packed and packed_graph(program, text)) or pooled_graph(program, text)

    def opened(self, program: Program, folder: Path, more_threads: Context | None) -> "TextModel":
        """`folder` has the saved graph. `more_threads` is for a second engine that maps it too."""
        domains, text, wide = self.saved_domains, self.program, None
        saved = None if domains is None else SavedGraph(folder, domains)
        graph = saved or self.graph(program)
        if more_threads and saved:
            wide = replace(text, engine=start_engine(graph, more_threads))
        return replace(
            self,
            program=replace(text, engine=start_engine(graph, program.origin.context)),
            latency_program=wide,
            tokenizer=Tokenizer(self.tokenizer_source, text.description),
        )
