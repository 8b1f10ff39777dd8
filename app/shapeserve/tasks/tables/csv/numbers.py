"""Read a CSV column as numbers."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapeserve.errors import quote
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tasks.tables.table import Cells, Unreadable
from shapeserve.tensors.convert import EXACT_IN_FLOAT64
from shapeserve.tensors.dtypes import Array, DType

_OTHER_MARK = {".": ",", ",": "."}
_THOUSANDS = {".": r"\.", ",": ",", " ": "[ \u00a0\u202f]", "'": "['\u2019]"}
# As pandas, R, spreadsheets and databases write a missing value.
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n")
_WORDS: dict[str, float | None] = {
    **dict.fromkeys(_MISSING),
    **{sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")},
    "true": 1,
    "false": 0,
}
_PLAIN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,6})?", re.ASCII)
_ANY_STYLE = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)
_MAX_DIGITS = 30


class NumberStyle(NamedTuple):
    decimal: str | None  # None until the file has shown it
    thousands: str | None
    options: ReadOptions

    @classmethod
    def of(cls, options: ReadOptions, delimiter: str) -> "NumberStyle":
        usual = "." if delimiter == "," else None
        decimal = options.decimal or _OTHER_MARK.get(options.thousands or "", usual)
        return cls(decimal, options.thousands, options)

    def shown_by(self, columns: Iterable[Any]) -> "NumberStyle":
        """With the mark of the numbers, such as 2,5, in which it cannot be for thousands."""
        if self.decimal is not None:
            return self
        counts = dict.fromkeys(_OTHER_MARK, 0)
        for texts in columns:
            for mark in counts:
                if _count(marked := pc.match_substring(texts, mark)):
                    own = self.ungrouped(pc.utf8_trim_whitespace(texts.filter(marked)))
                    fraction = rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$"
                    counts[mark] += _count(pc.match_substring_regex(own, fraction))
                    counts[mark] -= _count(pc.match_substring_regex(own, _either_way(mark)))
        if counts["."] == counts[","]:
            return self
        return self._replace(decimal=max(counts, key=counts.__getitem__))

    def ungrouped(self, texts: Any) -> Any:
        if self.thousands is None:
            return texts
        is_grouped = pc.match_substring_regex(texts, _grouped(self.thousands))
        without = pc.replace_substring_regex(texts, _THOUSANDS[self.thousands], "")
        return pc.if_else(is_grouped, without, texts)


def looks_like_number(text: str) -> bool:
    return _ANY_STYLE.fullmatch(text.strip()) is not None


def is_value_word(text: str) -> bool:
    """Such as `true` or `NaN`, which a number column may hold."""
    return text.strip().lower() in _WORDS


def read_numbers(texts: Any, dtype: DType, style: NumberStyle) -> Cells:
    if (numbers := _at_once(texts, dtype, style)) is not None:
        return numbers
    texts = style.ungrouped(pc.utf8_trim_whitespace(texts))
    is_missing = pc.is_in(pc.ascii_lower(texts), pa.array(_MISSING))
    texts = pc.if_else(is_missing, pa.scalar(None, texts.type), texts)
    if (numbers := _at_once(texts, dtype, style)) is not None:
        return numbers
    encoded = pc.dictionary_encode(texts, null_encoding="encode")
    distinct = [_number(text or "", dtype, style) for text in encoded.dictionary.to_pylist()]
    return [distinct[at] for at in encoded.indices.to_pylist()]


def _at_once(texts: Any, dtype: DType, style: NumberStyle) -> Array | None:
    if style.decimal != "." and _count(pc.match_substring(texts, ".")):
        return None
    if style.decimal == ",":
        texts = pc.replace_substring(texts, ",", ".")
    with suppress(pa.ArrowInvalid):
        numbers: Array = texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
        # Past these, an integer has been rounded, or a number such as 1e999 has become infinity.
        most = math.inf if dtype.kind == "float" else EXACT_IN_FLOAT64
        if not (np.abs(numbers) >= most).any():
            return numbers
    return None


def _number(text: str, dtype: DType, style: NumberStyle) -> float | Unreadable | None:
    if (plain := text.lower()) in _WORDS:
        return _WORDS[plain]
    if style.decimal != ".":
        plain = "" if "." in plain else plain.replace(style.decimal or ".", ".")
    if not _PLAIN.fullmatch(plain):
        return Unreadable(_why_not(text, style))
    if dtype.kind != "float" and (exact := Decimal(plain)).adjusted() < _MAX_DIGITS:
        return int(exact) if exact == int(exact) else float(exact)
    number = float(plain)
    return number if math.isfinite(number) else Unreadable(f"{quote(text)} is too large a number")


def _why_not(text: str, style: NumberStyle) -> str:
    spelt, cell = style.options.spelt, quote(text)
    for mark in _OTHER_MARK:
        if re.fullmatch(_either_way(mark), text):
            fraction, whole = text.replace(mark, "."), text.replace(mark, "")
            return (
                f"{cell} may mean {fraction} or {whole}; "
                f"say which with {spelt('decimal', mark)} or {spelt('thousands', mark)}"
            )
        if mark != style.decimal and re.fullmatch(rf"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?", text):
            name = "comma" if mark == "," else "point"
            return (
                f"{cell} has a decimal {name}; if the whole file has, add {spelt('decimal', mark)}"
            )
    for mark in _THOUSANDS:
        if re.fullmatch(_grouped(mark), text):
            return f"{cell} has marks between its thousands; add {spelt('thousands', mark)}"
    return f"expected a number such as -12{style.decimal or '.'}5, or an empty cell, got {cell}"


def _either_way(mark: str) -> str:
    return rf"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"


def _grouped(mark: str) -> str:
    decimal = _OTHER_MARK.get(mark, ".,")
    return rf"^[+-]?[1-9][0-9]{{0,2}}({_THOUSANDS[mark]}[0-9]{{3}})+([{decimal}][0-9]*)?$"


def _count(matches: Any) -> int:
    return int(matches.true_count)
