"""Lays out and paints the markers of one day panel: a symbol and a number beside each spine, with a leader line."""

from typing import NamedTuple

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QFontMetrics, QPainter, QPen

from spinetrace.analysis.spines_by_day import SpinesByDay
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.plotting.label_placement import HEAD_RADIUS_UM, place_labels
from spinetrace.ui.days import marker_styles

# The suffix _px means screen pixels, and _grid means pixels of the template grid.
_SYMBOL_SIZE_PX = 10
_MIN_GAP_PX = 4  # so that a leader line shows its direction
_MAX_GAP_PX = 36
_MIN_MAX_GAP_GRID = 2.5 * MICRON  # a marker can clear a thick shaft at any zoom
_MIN_ZOOM_FOR_NUMBERS = 1.8
_MIN_ZOOM_FOR_ALL_SPINES = 1.0  # below it a symbol is wider than the usual spacing of spines, 1 µm
_MAX_OVERHANG_GRID = 6 * MICRON  # of a marker beyond the image's border
_MAX_MARKER_COUNT = 300  # per panel; more could not be read


class MarkedSpine(NamedTuple):
    """A spine to mark in one frame.

    Attributes
    ----------
    spine : int
        Its number.
    head_grid : Array
        (2,) YX on the template.
    fate, state : str
        As for `marker_styles.draw_marker`.
    is_selected : bool
        Whether to highlight it.
    """

    spine: int
    head_grid: Array
    fate: str
    state: str
    is_selected: bool

    @classmethod
    def from_table(cls, table: SpinesByDay, row: int, frame: int, selected_spine: int | None) -> MarkedSpine:
        """Return the cell of `table` in `row` and `frame`. An untracked seed counts as present."""
        spine = table.spines[row]
        fate = "" if table.uncounted_reasons[row] else table.fates[row]
        state = table.states[row, frame] or "present"
        return cls(spine, table.positions_grid[row, frame, 1:], fate, state, spine == selected_spine)


class Marker(NamedTuple):
    """A placed marker.

    Attributes
    ----------
    target : MarkedSpine
        What it names.
    text : str
        The number, or empty if only the symbol fits.
    size_px : Array
        (2,) the height and the width of its box.
    points_grid : Array
        (3, 2) YX on the template: the centre of the box, and the two ends of the leader line.
    """

    target: MarkedSpine
    text: str
    size_px: Array
    points_grid: Array


def lay_out_markers(
    spines: list[MarkedSpine], foreground: Array, bounds_grid: Array, zoom: float, metrics: QFontMetrics
) -> list[Marker]:
    """Place the markers of one panel. If the numbers leave some without a position, only the symbols are placed.

    Parameters
    ----------
    spines : list of MarkedSpine
        The spines in view.
    foreground : Array
        (height, width) on the template, from `compute_foreground`.
    bounds_grid : Array
        (2, 2) YX of the upper left and the lower right corner of the view.
    zoom : float
        Screen pixels per grid pixel.
    metrics : QFontMetrics
        Of the numbers' font.

    Returns
    -------
    list of Marker
        Without those that have no free position. The selected spine has priority, then those that are gained or lost.
        At a low zoom only these are marked.
    """
    if zoom < _MIN_ZOOM_FOR_ALL_SPINES:
        spines = [
            item for item in spines if item.is_selected or (item.state == "present" and item.fate not in ("", "stable"))
        ]
    if len(spines) > _MAX_MARKER_COUNT:
        spines = [item for item in spines if item.is_selected]
    spines = sorted(
        spines, key=lambda item: (not item.is_selected, not item.fate, item.state == "absent", item.fate == "stable")
    )
    bounds_grid = bounds_grid.clip(-_MAX_OVERHANG_GRID, np.add(foreground.shape, _MAX_OVERHANG_GRID))
    corner_grid = np.ceil(bounds_grid[0] + 0.5).astype(int)
    view_shape = (np.floor(bounds_grid[1] + 0.5).astype(int) - corner_grid).clip(0)
    foreground = Patch(int(corner_grid[0]), int(corner_grid[1]), np.empty(view_shape, bool)).crop_image(foreground)
    heads_grid = np.reshape([item.head_grid for item in spines], (-1, 2)) - corner_grid
    max_gap_grid = max(_MAX_GAP_PX / zoom, _MIN_MAX_GAP_GRID)
    for has_numbers in (True, False) if zoom > _MIN_ZOOM_FOR_NUMBERS else (False,):
        texts = [str(item.spine) if item.is_selected or (has_numbers and item.fate) else "" for item in spines]
        sizes_px = np.full((len(spines), 2), _SYMBOL_SIZE_PX, float)
        for size_px, text in zip(sizes_px, texts, strict=True):
            if text:
                size_px[:] = metrics.ascent() + 2, _SYMBOL_SIZE_PX + metrics.horizontalAdvance(text) + 3
        layout = place_labels(
            heads_grid,
            HEAD_RADIUS_UM * MICRON,
            sizes_px / zoom,
            foreground,
            max_gap_grid,
            min_gap=_MIN_GAP_PX / zoom,
        )
        if len(layout.placed_indices) == len(spines):
            break
    points_grid = np.concatenate([layout.centres[:, None], layout.leaders], axis=1) + corner_grid
    return [Marker(spines[index], texts[index], sizes_px[index], points_grid[index]) for index in layout.placed_indices]


def get_marker_rectangle(marker: Marker, centre_px: Array) -> QRectF:
    """Return the box of `marker`, whose centre is at the XY screen position `centre_px`."""
    height_px, width_px = marker.size_px
    return QRectF(centre_px[0] - width_px / 2, centre_px[1] - height_px / 2, width_px, height_px)


def paint_marker(painter: QPainter, marker: Marker, points_px: Array, zoom: float) -> None:
    """Paint a marker and its leader line, which is dotted unless the spine is present.

    Parameters
    ----------
    painter : QPainter
        Active painter. Its pen is replaced.
    marker : Marker
        That of the selected spine has a white box and leader line, and a dotted circle where it is not present.
    points_px : Array
        (3, 2) `marker.points_grid` as XY screen positions.
    zoom : float
        Screen pixels per grid pixel.
    """
    target = marker.target
    rectangle = get_marker_rectangle(marker, points_px[0])
    line_style = Qt.PenStyle.SolidLine if target.state == "present" else Qt.PenStyle.DotLine
    if target.is_selected:
        painter.fillRect(rectangle, QColor("black"))
        painter.setPen(QPen(QColor("white"), 1.2))
        painter.drawRect(rectangle)
        painter.setPen(QPen(QColor("white"), 2, line_style))
    else:
        painter.setPen(QPen(marker_styles.FATE_COLOURS[target.fate], 1, line_style))
    painter.drawLine(QPointF(*points_px[1]), QPointF(*points_px[2]))
    if target.is_selected and target.state != "present":  # no head shows where the line points
        painter.setPen(QPen(QColor("white"), 1, line_style))
        radius_px = HEAD_RADIUS_UM * MICRON * zoom
        head_px = points_px[1] + radius_px * (points_px[1] - points_px[2]) / np.hypot(*points_px[1] - points_px[2])
        painter.drawEllipse(QPointF(*head_px), radius_px, radius_px)
    symbol_centre = QPointF(rectangle.left() + _SYMBOL_SIZE_PX / 2 + bool(marker.text), rectangle.center().y())
    marker_styles.draw_marker(painter, symbol_centre, 0.3 * _SYMBOL_SIZE_PX, target.fate, target.state)
    painter.drawText(rectangle.adjusted(_SYMBOL_SIZE_PX, -2, 0, 2), Qt.AlignmentFlag.AlignCenter, marker.text)
