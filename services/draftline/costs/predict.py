"""What a cost table says of shapes between and beyond its points."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # `make gpu-check` profiles without pydantic
    from draftline.costs.table import DraftTable, VerifyTable

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Curve = tuple[Floats, Floats]


def curve(points: Iterable[tuple[float, float]]) -> Curve:
    xs, ys = np.array(sorted(dict(points).items()), dtype=np.float64).T
    return xs, ys


def rising(ys: Floats) -> Floats:
    """More work never costs less, whatever the noise says."""
    return np.asarray((np.maximum.accumulate(ys) + np.minimum.accumulate(ys[::-1])[::-1]) / 2)


def _extended(at: Ints | Floats, xs: Floats, ys: Floats) -> Floats:
    """Linear between the points. Past them it follows the slope of their upper half, which noise moves less."""
    middle = max(0, int(np.searchsorted(xs, xs[-1] / 2, side="right")) - 1)
    slope = (ys[-1] - ys[middle]) / (xs[-1] - xs[middle]) if len(xs) > 1 else ys[-1] / xs[-1]
    return np.asarray(np.interp(at, xs, ys) + np.maximum(at - xs[-1], 0) * max(slope, 0))


def _shares(at: float, xs: list[int]) -> list[tuple[int, float]]:
    """Linear interpolation as weights on ascending points. Past them, the line through the first and last."""
    if at <= xs[0] or len(xs) == 1:
        return [(xs[0], 1.0)]
    high = next((x for x in xs if x >= at), xs[-1])
    low = xs[0] if at > high else xs[xs.index(high) - 1]
    share = (at - low) / (high - low)
    return [(low, 1 - share), (high, share)]


class VerifyCosts:
    """The series with the fewest sequences and the shortest context draws the staircase over rows.

    Every other series counts as an offset from that one, so it needs only a few points.
    """

    def __init__(self, table: "VerifyTable") -> None:
        self.table = table
        series: dict[tuple[int, int], list[tuple[float, float]]] = defaultdict(list)
        for point in table.points:
            # Further attention tiles are charged by the caller, to the very sequences that open them.
            ms = point.ms - self._even_attention_ms(point.sequences, point.rows, point.context)
            series[point.context, point.sequences].append((point.rows, max(ms, point.ms / 10)))
        self.rows, base_ms = curve(series[min(series)])
        self._base_ms = rising(base_ms)
        self._offsets: dict[int, dict[int, Curve]] = defaultdict(dict)
        for (context, sequences), points in sorted(series.items()):
            rows, times = curve(points)
            is_base = (context, sequences) == min(series)
            self._offsets[context][sequences] = rows, times * 0 if is_base else times - self._staircase(rows)

    def ms(self, num_sequences: int, rows: Ints, context: float) -> Floats:
        """Without attention tiles beyond each sequence's first."""
        offset = np.zeros(len(rows))
        for level, level_share in _shares(context, list(self._offsets)):
            curves = self._offsets[level]
            for sequences, share in _shares(num_sequences, [0, *curves]):
                if sequences:
                    offset += level_share * share * np.interp(rows, *curves[sequences])
        base = self._staircase(rows)
        return np.asarray(np.maximum(base + offset, base / 2))

    def even_ms(self, num_sequences: int, num_rows: int, context: int) -> float:
        """The whole cost of a step whose rows are spread evenly."""
        ms = self.ms(num_sequences, np.array([num_rows]), context)[0]
        return float(ms) + self._even_attention_ms(num_sequences, num_rows, context)

    def _even_attention_ms(self, num_sequences: int, num_rows: int, context: int) -> float:
        tile = self.table.attention_tile or num_rows
        each, extra = divmod(num_rows, num_sequences)
        further = extra * (each // tile) + (num_sequences - extra) * (max(each - 1, 0) // tile)
        return further * context * self.table.attention_tile_ms / 1000

    def _staircase(self, rows: Ints | Floats) -> Floats:
        """A part-full tile costs what the full one does, unless a point within it says otherwise."""
        if (step := self.table.row_step) > 1:
            next_point = np.append(self.rows, np.inf)[np.searchsorted(self.rows, rows)]
            rows = np.minimum(np.ceil(rows / step) * step, next_point)
        return _extended(rows, self.rows, self._base_ms)


class DraftCosts:
    def __init__(self, table: "DraftTable") -> None:
        self.table = table
        series: dict[int, list[tuple[float, float]]] = defaultdict(list)
        for point in table.points:
            series[point.sequences].append((point.depth, point.ms))
        self._series = {sequences: curve(points) for sequences, points in sorted(series.items())}
        self._grid = np.zeros((1, 1))

    def ms(self, sequences: Ints | int, depths: Ints | int) -> Floats:
        """Catching up is not included."""
        try:
            return np.asarray(self._grid[sequences, depths])
        except IndexError:
            self._fill(np.maximum(self._grid.shape, [2 * np.max(sequences) + 1, 2 * np.max(depths) + 1]))
            return np.asarray(self._grid[sequences, depths])

    def _fill(self, shape: Ints) -> None:
        measured = np.array(list(self._series), dtype=np.float64)
        by_depth = np.array([_extended(np.arange(shape[1]), xs, rising(ys)) for xs, ys in self._series.values()])
        self._grid = np.array([_extended(np.arange(shape[0]), measured, rising(ys)) for ys in by_depth.T]).T
        self._grid[0, :] = self._grid[:, 0] = 0
