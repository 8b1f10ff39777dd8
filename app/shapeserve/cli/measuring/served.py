"""Run one version of a served model on the data."""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from shapeserve.cli.measuring.data import DataOptions
from shapeserve.cli.measuring.local import MADE_UP_BATCHES, SHORT_SECONDS, first_rows
from shapeserve.cli.options import LOCAL_LIMITS, read_file
from shapeserve.client import Client, bodies
from shapeserve.client.channel import Channel, path_of, read
from shapeserve.errors import InvalidRequest, quote
from shapeserve.tasks.offline.text_scorer import text_layout
from shapeserve.tasks.tables.extra import require_arrow
from shapeserve.tasks.tables.feeds import good_rows, raise_first
from shapeserve.tasks.text.sentences import sample_texts
from shapeserve.tensors.dtypes import parse_dtype
from shapeserve.tensors.samples import random_array
from shapeserve.tensors.signature import Tensors
from shapeserve.wire.compression import GZIP_MAGIC, expand

_TEXTS_A_REQUEST = 64
_SECONDS, _RETRIES = 300, 3


@contextmanager
def served_versions(
    url: str, names: Sequence[str], data: DataOptions
) -> Iterator[list["ServedVersion"]]:
    key = os.environ.get("SHAPESERVE_API_KEY") or os.environ.get("SHAPESERVE_ADMIN_KEY")
    with (
        Client(url, api_key=key) as client,
        closing(Channel(url, key, None, _SECONDS, _RETRIES, {})) as channel,
    ):
        yield [ServedVersion(client, channel, name, data) for name in names]


class ServedVersion:
    size: int | None = None

    def __init__(self, client: Client, channel: Channel, name: str, data: DataOptions) -> None:
        self._id, _, self._version = name.rpartition("@")
        if not (self._id and self._version):
            raise InvalidRequest(f"with --url, write ID@VERSION; got {quote(name)}")
        self._client, self._channel = client, channel
        self._data, self.seconds, self.rows = data, 0.0, 0
        # This also loads the version, which must not count as its time.
        self._info = info = self._get("models", self._id)
        self.takes_text = "text" in info
        labels = {each["name"]: each["labels"] for each in info["outputs"] if "labels" in each}
        if classes := info.get("text", info.get("image", {})).get("labels"):
            labels["labels"] = sorted(classes) if self.takes_text else classes  # as its scores are
        self.labels: Mapping[str, Sequence[object]] = labels

    def made_up(self) -> list[Tensors]:
        """The shapes of its example, with random floats. Other values may have a meaning."""
        example = self._get("models", self._id, "example")["inputs"]
        metadata = self._get("v2", "models", self._id, "versions", self._version)
        rng, batches = np.random.default_rng(0), [dict(example) for _ in range(MADE_UP_BATCHES)]
        for spec in metadata["inputs"]:
            given = example.get(spec["name"])
            if given is not None and (dtype := parse_dtype(spec["datatype"])).kind == "float":
                shape = tuple(given["shape"]) if isinstance(given, dict) else np.shape(given)
                for feeds in batches:
                    feeds[spec["name"]] = random_array(dtype, shape, rng).tolist()
        return batches

    def answers(self, made_up: Sequence[Tensors]) -> Iterator[Tensors]:
        data, path = self._data, self._data.data
        if data.kind == "texts" or (path is None and self.takes_text):
            yield from map(self._answer_texts, self._texts())
        elif path is None:
            yield from (self._predict(json.dumps({"inputs": feeds}).encode()) for feeds in made_up)
        elif data.kind == "photos":
            from shapeserve.tasks.offline.photo_folder import PhotoFolder

            for photo in PhotoFolder(path).paths[: data.rows]:
                yield self._predict(read_file(photo))
        else:
            answer = self._predict(self._body(read_file(path)))
            yield (
                {name: rows[: data.rows] for name, rows in answer.items()}
                if data.format
                else answer
            )

    def time_again(self, made_up: Sequence[Tensors]) -> None:
        """Once more if that is quick, and not often, since others use the server too."""
        if self.seconds < SHORT_SECONDS and str(self._data.data) != "-":
            self.seconds, self.rows = 0.0, 0
            deque(self.answers(made_up), 0)

    def _body(self, content: bytes) -> bytes:
        """As `/predict` takes it."""
        if content.startswith(GZIP_MAGIC):
            content = expand(content, "gzip", LOCAL_LIMITS)
        text = content.removeprefix(b"\xef\xbb\xbf").strip()
        if self._data.format == "jsonl":
            lines = islice(filter(bytes.strip, text.splitlines()), self._data.rows)
            return b'{"records": [%b]}' % b",".join(lines)
        is_bare = self._data.format is None and text[:1] in b"[{" and b'"inputs"' not in text
        return b'{"inputs": %b}' % text if is_bare else content

    def _predict(self, body: bytes) -> Tensors:
        headers, params = {"accept": "application/x-npz"}, {"version": self._version}
        if self._data.kind == "rows" and self._data.format == "csv":
            headers["content-type"] = "text/csv"
            params |= self._data.as_query()
        path, started = path_of("models", self._id, "predict"), perf_counter()
        reply = self._channel.send(
            "POST", path, safe=True, content=body, headers=headers, params=params
        )
        self.seconds += perf_counter() - started
        arrays = read(reply, bodies.npz_arrays)
        self.rows += len(np.atleast_1d(next(iter(arrays.values()), 0))[: self._data.rows])
        return arrays

    def _texts(self) -> Iterator[list[Any]]:
        data = self._data
        if not (data.data and data.format and data.text):
            yield sample_texts(self._info["task"])
            return
        require_arrow("reading a file of rows")
        from shapeserve.tasks.offline.reading import read_tables

        layout = text_layout(data.text)
        tables = read_tables(data.data, data.format, layout, (), data.reading)
        pieces = (piece for table, _ in tables for piece in table.pieces(_TEXTS_A_REQUEST))
        for table in first_rows(pieces, data.rows):
            feeds, _, bad = good_rows(table, layout, layout.sources(table))
            raise_first([*table.unreadable, *bad.values()])
            yield [row if len(row) > 1 else row[0] for row in next(iter(feeds.values())).tolist()]

    def _answer_texts(self, texts: list[Any]) -> Tensors:
        data, client, started = self._data, self._client, perf_counter()
        options: dict[str, Any] = {
            "version": self._version,
            "truncate": data.truncate or not data.text or None,
        }
        if self._info.get("task") == "embed":
            answer = {
                "embedding": client.embed(self._id, texts, prompt_name=data.prompt_name, **options)
            }
        else:
            results = client.classify(self._id, texts, top=1 << 16, **options)
            by_label = [sorted(row, key=lambda each: each["label"]) for row in results]
            answer = {"scores": np.array([[each["score"] for each in row] for row in by_label])}
        self.seconds, self.rows = self.seconds + perf_counter() - started, self.rows + len(texts)
        return answer

    def _get(self, *parts: str) -> Any:
        reply = self._channel.send(
            "GET", path_of(*parts), safe=True, params={"version": self._version}
        )
        return read(reply, lambda reply: reply.json())
