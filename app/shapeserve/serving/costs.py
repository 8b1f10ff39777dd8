"""What runs of one kind of request have cost, and the choices that follow. Reads no clock."""

from collections import deque

_SAMPLES = 5
# A larger batch, or more threads, must save this share of the time to be chosen.
_WORTHWHILE = 0.03
_FIRST_GAP, _LONGEST_GAP = 4, 64


class _Trials:
    """Says when to try what does not look best: costs drift, and a first run is slow."""

    def __init__(self) -> None:
        self.count = 0
        self._gap = self._left = _FIRST_GAP

    def is_due(self) -> bool:
        self._left -= 1
        if self._left:
            return False
        self.count += 1
        self._gap = self._left = min(self._gap + 2, _LONGEST_GAP)
        return True


class _Curve:
    """Seconds a row on one engine, for batches of 1, 2, up to 4, up to 8 rows and so on."""

    def __init__(self) -> None:
        self.row_seconds: dict[int, float] = {}
        self._samples: dict[int, deque[float]] = {}

    def record(self, rows: int, seconds: float) -> None:
        step = (rows - 1).bit_length()
        if (samples := self._samples.get(step)) is None:
            samples = self._samples[step] = deque(maxlen=_SAMPLES)
        samples.append(seconds / rows)
        self.row_seconds[step] = sorted(samples)[(len(samples) - 1) // 2]


class Costs:
    """`wide` is the engine with more threads, which a worker may use while the others idle."""

    def __init__(self) -> None:
        self._curves = _Curve(), _Curve()
        self._size_trials, self._width_trials = _Trials(), _Trials()

    def record(self, rows: int, wide: bool, seconds: float) -> None:
        self._curves[wide].record(rows, seconds)

    def seconds(self, rows: int, wide: bool) -> float | None:
        """What a run of about this size took, if there was one."""
        each = self._curves[wide].row_seconds.get((rows - 1).bit_length())
        return None if each is None else each * rows

    def rows_within(self, seconds: float) -> float | None:
        known = [each for curve in self._curves for each in curve.row_seconds.values()]
        return seconds / max(min(known), 1e-9) if known else None

    def batch_rows(self, waiting: int, wide: bool) -> int:
        """The smallest batch that is about as cheap as any; all, while larger keeps paying."""
        if self._size_trials.is_due():
            return 1 << self._size_trials.count % ((waiting - 1).bit_length() + 1)
        costs = self._curves[wide].row_seconds
        enough = min(costs.values(), default=0) * (1 + _WORTHWHILE)
        step = min((step for step, each in costs.items() if each <= enough), default=0)
        return waiting if step == max(costs, default=0) else 1 << step

    def wide_pays(self, rows: int) -> bool:
        narrow, wide = self.seconds(rows, False), self.seconds(rows, True)
        if narrow is None or wide is None:
            return wide is None
        return (wide < narrow * (1 - _WORTHWHILE)) != self._width_trials.is_due()
