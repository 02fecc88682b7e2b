"""The image panels of a turnover figure: the aligned dendrite in each session, with its gains and losses."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spinetrace.analysis.results import Result
from spinetrace.analysis.spines_by_day import SpinesByDay, align_days
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.plotting.label_placement import HEAD_RADIUS_UM, compute_foreground, place_labels
from spinetrace.plotting.overlays import DISPLAY_GAMMA, compute_contrast_limits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

FONT_SIZE_POINTS = 7
_MAX_PANEL_COUNT = 8
_TITLE_HEIGHT_INCHES = 0.17
_FOOTER_HEIGHT_INCHES = 0.42  # for the scale bar, the legend and the count of checked events
_PANEL_GAP_INCHES = 0.06
_ARROWHEAD_SIZE_INCHES = 0.085
_MAX_GAP_RATIO = 5.0  # from a head to its arrowhead, in arrowhead sizes
_MIN_LEADER_RATIO = 0.7  # a longer gap is bridged by a line
_ARROWHEAD_VERTICES = np.array([0.5, -0.41 + 0.28j, -0.41 - 0.28j])  # x + iy, pointing right, in a unit circle


class EventStyle(NamedTuple):
    """How one kind of event is drawn. The fill repeats the colour, for print in grey.

    Attributes
    ----------
    frame_column : str
        The column of the events table that gives the frame in which the spine is present.
    colour, fill : str
        Of the arrowhead's edge and of its face.
    label : str
        For the legend.
    """

    frame_column: str
    colour: str
    fill: str
    label: str


EVENT_STYLES = {
    "gain": EventStyle("frame", "#1fbf84", "#1fbf84", "New"),
    "loss": EventStyle("since", "#ff6a3d", "none", "Lost by the next session"),
}


def compute_panels_height(result: Result, width_inches: float, max_height_inches: float) -> float:
    """Return the height in inches that `draw_turnover_figure` fills.

    Parameters
    ----------
    result : Result
        Its dendritic segments determine the panels' aspect ratio.
    width_inches, max_height_inches : float
        The available size.
    """
    extent_grid = align_days(result).compute_view_bounds(list(result.stretches.values()))[1]
    panel_count = len(_select_frames(result))
    column_count, inches_per_grid = _choose_columns(panel_count, extent_grid, width_inches, max_height_inches)
    row_height_inches = float(extent_grid[0]) * inches_per_grid + _TITLE_HEIGHT_INCHES
    return math.ceil(panel_count / column_count) * row_height_inches + _FOOTER_HEIGHT_INCHES


def draw_turnover_figure(figure: SubFigure, result: Result, size_inches: tuple[float, float]) -> None:
    """Draw up to eight evenly spaced sessions, above a legend, a scale bar and the count of checked events.

    Parameters
    ----------
    figure : SubFigure
        An empty subfigure.
    result : Result
        The view covers its dendritic segments, or the whole field if it has none.
    size_inches : tuple of float
        The subfigure's width and height.
    """
    aligned_days = align_days(result)
    spines_by_day = SpinesByDay.from_result(result, aligned_days)
    frames = _select_frames(result)
    centre, extent, depths = aligned_days.compute_view_bounds(list(result.stretches.values()))
    extent = extent.round()
    top, left = np.round(centre - (extent - 1) / 2).astype(int).tolist()
    window = Patch(top, left, np.empty(extent.astype(int), bool))
    column_count, inches_per_grid = _choose_columns(len(frames), extent, *size_inches)
    panel_height, panel_width = extent * inches_per_grid
    margin = (size_inches[0] - column_count * (panel_width + _PANEL_GAP_INCHES) + _PANEL_GAP_INCHES) / 2
    inches_to_fractions = 1 / np.tile(size_inches, 2)
    hidden_count = 0
    for index, frame in enumerate(frames):
        row, column = divmod(index, column_count)
        panel_left = margin + column * (panel_width + _PANEL_GAP_INCHES)
        panel_bottom = size_inches[1] - (row + 1) * (panel_height + _TITLE_HEIGHT_INCHES)
        bounds = inches_to_fractions * [panel_left, panel_bottom, panel_width, panel_height]
        axes = figure.add_axes(tuple(bounds))
        projection = aligned_days.compute_projection(frame, aligned_days.select_slices(frame, centre, depths))
        intensity = window.crop_image(projection.intensity, fill_value=np.nan)
        low, high = compute_contrast_limits(intensity)
        grey_levels = np.nan_to_num((intensity - low) / (high - low)).clip(0, 1) ** DISPLAY_GAMMA
        axes.imshow(grey_levels, cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()
        axes.set_title(result.time_axis.format_frame_title(frame), loc="left", fontsize=FONT_SIZE_POINTS, pad=2)
        heads = spines_by_day.positions_grid[:, frame, 1:] - [top, left]
        arrowhead_size = _ARROWHEAD_SIZE_INCHES / inches_per_grid
        hidden_count += _draw_arrowheads(axes, spines_by_day, frame, heads, intensity, arrowhead_size)
    footer_height = _FOOTER_HEIGHT_INCHES
    footer_width = size_inches[0] - 2 * _PANEL_GAP_INCHES
    footer_bounds = [_PANEL_GAP_INCHES, panel_bottom - footer_height, footer_width, footer_height]
    footer = figure.add_axes(tuple(inches_to_fractions * footer_bounds))
    footer.set(xlim=(0, footer_width), ylim=(0, 1))
    _draw_scale_bar(footer, footer_width - margin + _PANEL_GAP_INCHES, extent[1], inches_per_grid)
    _draw_legend(footer, result, hidden_count)


def _select_frames(result: Result) -> list[int]:
    """Return the frames that have a panel."""
    return sorted({round(frame) for frame in np.linspace(0, len(result.series) - 1, _MAX_PANEL_COUNT)})


def _choose_columns(
    panel_count: int, extent_grid: Array, width_inches: float, height_inches: float
) -> tuple[int, float]:
    """Return the number of columns that gives the largest panels, and their scale in inches per grid pixel."""
    scales = {
        column_count: min(
            ((width_inches - _PANEL_GAP_INCHES) / column_count - _PANEL_GAP_INCHES) / extent_grid[1],
            ((height_inches - _FOOTER_HEIGHT_INCHES) / math.ceil(panel_count / column_count) - _TITLE_HEIGHT_INCHES)
            / extent_grid[0],
        )
        for column_count in range(1, panel_count + 1)
    }
    column_count = max(scales, key=scales.__getitem__)
    return column_count, float(scales[column_count])


def _draw_arrowheads(
    axes: Axes, spines_by_day: SpinesByDay, frame: int, heads: Array, intensity: Array, size: float
) -> int:
    """Point an arrowhead of `size` grid pixels at each event's spine. Return how many had no free position."""
    events = spines_by_day.result.tables()["events"]
    rows = []
    kinds = []
    for kind, style in EVENT_STYLES.items():
        spines = events.spine[(events.event == kind) & (events[style.frame_column] == frame)]
        rows += np.searchsorted(spines_by_day.spines, spines).tolist()
        kinds += [kind] * len(spines)
    other_rows = np.setdiff1d(np.flatnonzero(spines_by_day.states[:, frame] == "present"), rows)
    layout = place_labels(
        heads[[*rows, *other_rows]],
        HEAD_RADIUS_UM * MICRON,
        np.full((len(rows), 2), size),
        compute_foreground(intensity),
        max(_MAX_GAP_RATIO * size, 2 * MICRON),
    )
    axes.set_autoscale_on(False)
    for index in layout.placed_indices:
        style = EVENT_STYLES[kinds[index]]
        centre, start, end = np.array([layout.centres[index], *layout.leaders[index]]) @ [1j, 1]
        vertices = centre + size * _ARROWHEAD_VERTICES * (start - centre) / abs(start - centre)
        axes.fill(vertices.real, vertices.imag, fc=style.fill, ec=style.colour, lw=0.6, gid=kinds[index])
        if abs(end - start) > _MIN_LEADER_RATIO * size:
            axes.plot([start.real, vertices[0].real], [start.imag, vertices[0].imag], color=style.colour, lw=0.4)
    return len(rows) - len(layout.placed_indices)


def _draw_scale_bar(footer: Axes, right_inches: float, panel_width_grid: float, inches_per_grid: float) -> None:
    """Draw a scale bar below the panels, where it covers no image."""
    length_um = max(
        length for length in (1, 2, 5, 10, 20, 50, 100) if length == 1 or length * MICRON < panel_width_grid / 3
    )
    left_inches = right_inches - length_um * MICRON * inches_per_grid
    footer.plot([left_inches, right_inches], [0.83] * 2, color="black", lw=2, solid_capstyle="butt", gid="bar")
    footer.text((left_inches + right_inches) / 2, 0.72, f"{length_um} µm", ha="center", va="top", size=FONT_SIZE_POINTS)


def _draw_legend(footer: Axes, result: Result, hidden_count: int) -> None:
    """Draw the arrowheads' legend, above the number of events that a person has checked."""
    footer.set_axis_off()
    for style in EVENT_STYLES.values():
        footer.plot([], [], ">", color=style.colour, mfc=style.fill, mew=0.6, ms=4.5, label=style.label)
    footer.legend(loc="upper left", ncols=2, frameon=False, fontsize=FONT_SIZE_POINTS, borderaxespad=0, handletextpad=0)
    events = result.tables()["events"]
    text = f"Gains and losses checked by a person: {events.checked.sum()} of {len(events)}."
    if hidden_count:
        text += f" No room for {hidden_count} arrowheads."
    footer.text(0.1, 0.3, text, va="center", size=FONT_SIZE_POINTS)
