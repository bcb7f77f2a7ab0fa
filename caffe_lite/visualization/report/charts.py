"""The geometry of line charts, in the coordinates of their SVG elements."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

COLOR_COUNT = 8
"""The number of line colors that the style sheet defines."""

_MAX_POINTS = 200
_MAX_DOTS = 30


class Marker(NamedTuple):
    """A highlighted point, and its text in the legend."""

    x: float
    y: float
    text: str


class Tick(NamedTuple):
    """A grid line's SVG coordinate along its axis, and its label."""

    position: float
    label: str


class Line(NamedTuple):
    """One series of a chart. A short series has a dot at each of its points."""

    name: str
    color_index: int
    points: list[tuple[float, float]]
    has_dots: bool


class Axis(NamedTuple):
    """The range of values that an axis shows."""

    min_value: float
    max_value: float
    is_logarithmic: bool = False

    @classmethod
    def from_values(cls, values: np.ndarray, prefer_logarithmic: bool = False) -> "Axis":
        """Create an axis that covers `values`. A linear axis also covers 0."""
        min_value = float(values.min())
        max_value = float(values.max())
        # A logarithmic axis needs a decade, or it would have too few ticks.
        if prefer_logarithmic and 0 < 10 * min_value < max_value:
            return cls(max(min_value, max_value * 1e-6) / 1.1, max_value * 1.1, is_logarithmic=True)
        return cls(min(min_value, 0), max_value if max_value > 0 else 1)

    def compute_positions(self, values: ArrayLike, start: float, stop: float) -> np.ndarray:
        """Map `values` to SVG coordinates, where the axis runs from `start` to `stop`."""
        transform = np.log if self.is_logarithmic else np.asarray
        value_range = np.array([self.min_value, self.max_value])
        return np.interp(transform(np.asarray(values)), transform(value_range), (start, stop))

    def compute_ticks(self, start: float, stop: float) -> list[Tick]:
        """Return ticks at multiples of 1, 2 or 5 times a power of ten."""
        values = self._list_log_ticks() if self.is_logarithmic else self._list_linear_ticks()
        positions = self.compute_positions(values, start, stop).tolist()
        return [Tick(position, _format_tick(value)) for position, value in zip(positions, values)]

    def _list_log_ticks(self) -> list[float]:
        min_exponent = math.floor(math.log10(self.min_value))
        exponents = range(min_exponent, math.ceil(math.log10(self.max_value)) + 1)
        mantissas = (1, 2, 5) if len(exponents) < 6 else (1,)
        ticks = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
        return [tick for tick in ticks if self.min_value <= tick <= self.max_value]

    def _list_linear_ticks(self) -> list[float]:
        min_step = (self.max_value - self.min_value) / 6
        unit = 10.0 ** math.floor(math.log10(min_step))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= min_step)
        indices = range(math.ceil(self.min_value / step), int(self.max_value / step + 1.001))
        return [index * step for index in indices]


UNIT_AXIS = Axis(0, 1)


@dataclass
class LineChart:
    """The input of the `line_chart` macro. All points are in SVG coordinates."""

    WIDTH: ClassVar[int] = 440
    HEIGHT: ClassVar[int] = 250
    # The edges of the plot area.
    LEFT: ClassVar[int] = 52
    RIGHT: ClassVar[int] = 420
    TOP: ClassVar[int] = 14
    BOTTOM: ClassVar[int] = 210

    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line]
    marker: Marker | None


def build_line_chart(
    title: str,
    series: Mapping[str, ArrayLike],
    *,
    x_label: str,
    x_axis: Axis,
    y_axis: Axis | None = None,
    prefer_logarithmic: bool = False,
    marker: Marker | None = None,
) -> LineChart | None:
    """Lay out a chart, or return None if it would have no points.

    Args:
        title: The chart's heading.
        series: The (N, 2) points of each line, by name. Points with None or NaN are dropped.
        x_label: The name of the horizontal axis.
        x_axis: The horizontal range.
        y_axis: The vertical range. By default it is fitted to the points.
        prefer_logarithmic: Whether a fitted `y_axis` is logarithmic if its range allows that.
        marker: A point to highlight, in the units of `series`.
    """
    downsampled = {name: _downsample_points(points) for name, points in series.items()}
    points_by_name = {name: points for name, points in downsampled.items() if len(points)}
    if not points_by_name:
        return None
    all_points = np.concatenate(list(points_by_name.values()))
    y_axis = y_axis or Axis.from_values(all_points[:, 1], prefer_logarithmic)

    def convert_to_svg(points: np.ndarray) -> list[tuple[float, float]]:
        x = x_axis.compute_positions(points[:, 0], LineChart.LEFT, LineChart.RIGHT)
        y = y_axis.compute_positions(points[:, 1], LineChart.BOTTOM, LineChart.TOP)
        return list(zip(x.tolist(), y.tolist()))

    if marker:
        ((x, y),) = convert_to_svg(np.array([[marker.x, marker.y]]))
        marker = Marker(x, y, marker.text)
    return LineChart(
        title=title,
        x_label=x_label,
        x_ticks=x_axis.compute_ticks(LineChart.LEFT, LineChart.RIGHT),
        y_ticks=y_axis.compute_ticks(LineChart.BOTTOM, LineChart.TOP),
        lines=[
            Line(name, index % COLOR_COUNT, convert_to_svg(points), len(points) <= _MAX_DOTS)
            for index, (name, points) in enumerate(points_by_name.items())
        ],
        marker=marker,
    )


def _downsample_points(points: ArrayLike) -> np.ndarray:
    """Average runs of adjacent finite points, which also smooths the losses of a long run."""
    array = np.array(points, float).reshape(-1, 2)
    array = array[np.isfinite(array).all(1)]
    if len(array) <= _MAX_POINTS:
        return array
    return np.array([run.mean(0) for run in np.array_split(array, _MAX_POINTS)])


def _format_tick(value: float) -> str:
    return f"{value / 1000:g}k" if 10_000 <= value < 1e7 else f"{value:g}"
