"""Read a CSV column as text.

A model takes a mistyped category for an unknown one, and answers without a word. So where the
graph lists a column's categories, a cell that is nearly one of them is mended or refused.
"""

import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pyarrow.compute as pc

from shapeserve.errors import quote
from shapeserve.graph.columns import ColumnUse
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tasks.tables.table import Cells, Unreadable


def read_texts(texts: Any, use: ColumnUse, options: ReadOptions) -> Cells:
    if options.verbatim or not use.categories:
        return list(texts.to_pylist())
    encoded = pc.dictionary_encode(texts, null_encoding="encode")
    distinct = [_category(text, use, options) for text in encoded.dictionary.to_pylist()]
    return [distinct[at] for at in encoded.indices.to_numpy().tolist()]


def _category(text: str | None, use: ColumnUse, options: ReadOptions) -> str | Unreadable | None:
    if text is None or text in use.categories or text == use.marker:
        return text
    if not (same := _as_it_looks(text)) or same == use.marker:
        return None
    if len(alike := _by_spelling(use.categories, _as_it_looks).get(same, [])) == 1:
        return alike[0]
    if near := _by_spelling(use.categories, _as_it_reads).get(_as_it_reads(text)):
        return Unreadable(
            f"the model has no category {quote(text)}; did you mean {quote(near[0])}? Correct it, "
            f"or add {options.spelt('verbatim', True)} to pass it on as it is"
        )
    return text


def _as_it_looks(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _as_it_reads(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip(' \t\0."') or text


@lru_cache(maxsize=1024)
def _by_spelling(categories: frozenset[str], spell: Callable[[str], str]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for category in sorted(categories):
        spellings.setdefault(spell(category), []).append(category)
    return spellings
