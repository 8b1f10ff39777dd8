"""Run a batch of tokenised texts of any lengths, and get one row of results for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from shapeserve.engine import Engine, RunControl
from shapeserve.graph.packing import REAL, SPREAD
from shapeserve.tasks.text.description import IDS, MASK, POSITIONS, TYPES, Description
from shapeserve.tasks.text.head import RESULT, pooling_feeds
from shapeserve.tensors.dtypes import Array

# One text, as three rows: its tokens' ids, their types, and whether each is pooled.
Tokens: TypeAlias = Array
# Which texts may share a run: none, those of one length, or any, padded on that side.
Merging: TypeAlias = Literal["alone", "equal", "right", "left"]

MAX_PADDED_LENGTH = 256  # padding is checked this far, and a longer text fills a run anyway
_MAX_QUERY_TOKENS, _MAX_REMEMBERED = 64, 256


@dataclass(frozen=True)
class TextProgram:
    description: Description
    inputs: Mapping[str, np.dtype[Any]]  # the model's own
    merging: Merging
    is_packed: bool  # whether its token-wise operators skip the padding
    engine: Engine
    _lone_feeds: dict[bytes, dict[str, Array]] = field(default_factory=dict, init=False)

    def run(self, texts: Sequence[Tokens], control: RunControl | None = None) -> Array:
        feeds = self._feeds_of_one(texts[0]) if len(texts) == 1 else self.feeds(texts)
        result: Array = self.engine.run(feeds, (RESULT,), control)[0]
        return result

    def _feeds_of_one(self, text: Tokens) -> dict[str, Array]:
        """Queries of one length differ only in their ids, and the rest takes 3% of their time."""
        described = self.description
        follows_ids = described.counts_from_pad and POSITIONS in self.inputs
        if follows_ids or described.fixed_length or text.shape[1] > _MAX_QUERY_TOKENS:
            return self.feeds([text])
        if (feeds := self._lone_feeds.get(key := text[1:].tobytes())) is None:
            if len(self._lone_feeds) >= _MAX_REMEMBERED:
                self._lone_feeds.clear()
            feeds = self._lone_feeds[key] = self.feeds([text])
        return feeds | {IDS: text[:1].astype(self.inputs[IDS])}

    def feeds(self, texts: Sequence[Tokens]) -> dict[str, Array]:
        described = self.description
        lengths = [text.shape[1] for text in texts]
        length = described.fixed_length or max(lengths)
        mask = np.arange(length) < np.array(lengths)[:, None]
        if self.merging == "left":
            mask = mask[:, ::-1]
        padded = np.zeros((3, len(texts), length), np.int64)
        padded[0] = described.pad_id
        padded[:, mask] = np.concatenate(texts, axis=1)
        made = {IDS: padded[0], TYPES: padded[1], MASK: mask}
        if POSITIONS in self.inputs and described.counts_from_pad:
            counted = padded[0] != described.pad_id
            made[POSITIONS] = counted.cumsum(1) * counted + described.pad_id
        elif POSITIONS in self.inputs:
            made[POSITIONS] = (mask.cumsum(1) - 1) * mask
        feeds = {name: np.ascontiguousarray(made[name], kind) for name, kind in self.inputs.items()}
        if self.is_packed:
            # Padding repeats the nearest token of its own text.
            feeds[REAL] = np.flatnonzero(mask)
            before = mask.cumsum().reshape(mask.shape)
            feeds[SPREAD] = before - mask if self.merging == "left" else before - 1
        return feeds | pooling_feeds(described.pooling, mask, padded[2])
