"""The figure of a single stack, and the straightened image of a branch."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from spinetrace.analysis.results import Result
from spinetrace.analysis.straightening import HALF_WIDTH_UM, PITCH_UM, StraightenedBranch, straighten_branches
from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.plotting.dendrite_scene import DendriteScene
from spinetrace.plotting.figures import FigureSpecification
from spinetrace.plotting.label_placement import HEAD_RADIUS_UM, compute_foreground, place_labels
from spinetrace.plotting.overlays import DISPLAY_GAMMA, compute_contrast_limits, find_mask_contours, get_spine_colour
from spinetrace.plotting.spine_colours import CLASS_COLOURS, Colour, compute_spine_colours

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FIGURE_WIDTH_INCHES = 7.2  # two columns of a journal
_STRIP_LENGTH_UM = 50.0  # in one row of a straightened image, so that all have the same scale
_STRIP_MARGIN_INCHES = 0.3  # for the axis below each row
_STRIP_HEIGHT_INCHES = _FIGURE_WIDTH_INCHES * 2 * HALF_WIDTH_UM / _STRIP_LENGTH_UM + _STRIP_MARGIN_INCHES
_OVERVIEW_HEIGHT_LIMITS_INCHES = 1.5, 3.8
_PLOT_HEIGHT_INCHES = 1.7
_MAX_PROFILE_TREE_COUNT = 5  # drawn individually; more lines cannot be told apart
_HISTOGRAM_BIN_COUNT = 14
_NUMBER_SIZE_POINTS = 6
_DIGIT_SIZE_UM = 0.62, 0.42  # height and width, at that font size and the scale of a row
_MAX_NUMBER_GAP_UM = 2.0
_CENTRE_LINE_COLOUR = "#d62728"  # unlike any class's
_DISTANCE_LABEL = "Distance from the root (µm)"


def make_dendrite_figure(result: Result) -> FigureSpecification:
    """Return the figure of the dendrites in one frame: an overview, a straightened branch and four distributions.

    Parameters
    ----------
    result : Result
        Of spines. In a series, the figure shows the frame that the tree refers to.

    Raises
    ------
    InputError
        If there is no dendrite.
    """
    if not result.tree.branches:
        raise InputError("The figure needs a dendrite, and none was found. Check the pixel size, or add a branch.")
    height_um, width_um = np.multiply(result.series.plane_shape, result.series.grid.pixel_sizes)
    overview_height_inches = float(
        np.clip(_FIGURE_WIDTH_INCHES * height_um / width_um, *_OVERVIEW_HEIGHT_LIMITS_INCHES)
    )
    heights_inches = overview_height_inches, _STRIP_HEIGHT_INCHES + 0.3, _PLOT_HEIGHT_INCHES
    return FigureSpecification(
        partial(_draw_figure, result, heights_inches), (_FIGURE_WIDTH_INCHES, sum(heights_inches))
    )


def make_straightened_figure(straightened: StraightenedBranch) -> FigureSpecification:
    """Return a branch's straightened image with numbered outlines, wrapped into rows at a fixed scale."""
    colours = {spine: get_spine_colour(spine) for spine in straightened.spines}
    row_count = max(math.ceil(straightened.branch.length_um / _STRIP_LENGTH_UM), 1)

    def draw_rows(figure: Figure) -> None:
        """Draw a strip in each row of `figure`."""
        for row, axes in enumerate(figure.subplots(row_count, squeeze=False)[:, 0]):
            start_um = straightened.distances_um[0] + row * _STRIP_LENGTH_UM
            _draw_strip(axes, straightened, colours, (start_um, start_um + _STRIP_LENGTH_UM))
            _draw_spine_numbers(axes, straightened, colours)

    return FigureSpecification(draw_rows, (_FIGURE_WIDTH_INCHES, row_count * _STRIP_HEIGHT_INCHES))


def draw_density_profile(axes: Axes, result: Result) -> None:
    """Plot the spine density against the distance from the root, for the longest trees.

    Parameters
    ----------
    axes : Axes
        Empty.
    result : Result
        Of spines. They are counted in the frame that the tree refers to.
    """
    table = result.profile
    table = table[(table.frame == result.tree.frame) & (table.tree <= _MAX_PROFILE_TREE_COUNT)]
    for tree_number, rows in table.groupby("tree"):
        midpoints_um = (rows.start_distance + rows.end_distance) / 2
        numbers = [number for number, branch in result.tree.branches.items() if branch.tree_number == tree_number]
        label = str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}–{numbers[-1]}"
        axes.plot(midpoints_um, rows.density, ".-", label=label, lw=1)
    axes.set(xlabel=_DISTANCE_LABEL, ylabel="Spines per µm", xlim=(0, None))
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    if table.tree.nunique() > 1:
        axes.legend(
            frameon=False,
            fontsize="x-small",
            ncols=_MAX_PROFILE_TREE_COUNT,
            title="Branches",
            title_fontsize="x-small",
            loc="lower left",
            bbox_to_anchor=(0, 1),
            handlelength=1,
            columnspacing=0.8,
            handletextpad=0.3,
            borderaxespad=0,
            borderpad=0,
        )


def _draw_figure(result: Result, heights_inches: tuple[float, ...], figure: Figure) -> None:
    import matplotlib

    matplotlib.rcParams["font.size"] = 8  # `open_figure` restores it
    scene = DendriteScene.from_result(result, result.tree.frame)
    spines = scene.spines[scene.spines.branch.notna()]
    colours = compute_spine_colours(result.measurements, "class", scene.frame).colours
    overview_panel, strip_panel, plot_panel = figure.subfigures(3, squeeze=False, height_ratios=heights_inches)[:, 0]
    _draw_overview(overview_panel.subplots(), scene, spines, colours)
    spine_counts = spines.branch.value_counts()
    branch = max(
        result.tree.branches.values(), key=lambda branch: (spine_counts.get(branch.number, 0), branch.length_um)
    )
    (straightened,) = straighten_branches(result, [branch])
    strip_axes = strip_panel.subplots()
    start_um, end_um = straightened.distances_um[[0, -1]]
    _draw_strip(strip_axes, straightened, colours, (start_um, min(end_um, start_um + 2 * _STRIP_LENGTH_UM)))
    strip_axes.set_xlabel(f"Branch {branch.number}, straightened: {_DISTANCE_LABEL.lower()}")
    profile_axes, class_axes, volume_axes, neighbour_axes = plot_panel.subplots(1, 4, width_ratios=(1.4, 0.7, 1, 1.1))
    draw_density_profile(profile_axes, result)
    _draw_class_counts(class_axes, spines["class"])
    if result.series.is_stack:
        _draw_histogram(volume_axes, spines.volume_um3, "Volume (µm³)")
    else:
        _draw_histogram(volume_axes, spines.volume, "Volume (µm² of shaft)")
    _draw_histogram(neighbour_axes, spines.neighbour_distance, "To nearest spine (µm)")


def _draw_overview(axes: Axes, scene: DendriteScene, spines: pd.DataFrame, colours: dict[int, Colour]) -> None:
    """Draw the maximum projection with the branches, their numbers, the roots, the outlines and a scale bar."""
    from matplotlib.collections import LineCollection
    from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

    result = scene.result
    pixel_height_um, pixel_width_um = result.series.grid.pixel_sizes
    projection = result.series.compute_max_projection(scene.frame)
    axes.imshow(_normalize_intensity(projection), cmap="gray", vmin=0, vmax=1, aspect=pixel_height_um / pixel_width_um)
    axes.set_autoscale_on(False)
    for number, branch in result.tree.branches.items():
        _, y_px, x_px = scene.nodes_px[branch.node_indices].T
        axes.plot(x_px, y_px, color=_CENTRE_LINE_COLOUR, lw=0.6)
        _, y_px, x_px = scene.get_midpoint(branch)
        badge = {"boxstyle": "square,pad=0.15", "facecolor": "black", "linewidth": 0, "alpha": 0.8}
        axes.text(x_px, y_px, str(number), color="white", size=7, ha="center", va="center", bbox=badge, clip_on=True)
    _, y_px, x_px = scene.roots_px.T
    axes.plot(x_px, y_px, "o", color="white", mec="black", mew=0.5, ms=4, clip_on=False)
    masks = {spine: result.state.segmentations[spine, scene.frame].mask for spine in spines.spine}
    contours = [(spine, contour) for spine, mask in masks.items() if mask for contour in find_mask_contours(mask)]
    line_colours = [colours[spine] for spine, _ in contours]
    axes.add_collection(LineCollection([contour[:, ::-1] for _, contour in contours], colors=line_colours, lw=0.5))
    width_um = projection.shape[1] * pixel_width_um
    bar_length_um = max((length_um for length_um in (2, 5, 10, 20, 50) if length_um < width_um / 5), default=1)
    bar_style = {"loc": "lower right", "color": "white", "frameon": False, "label_top": True, "pad": 0.5}
    axes.add_artist(AnchoredSizeBar(axes.transData, bar_length_um / pixel_width_um, f"{bar_length_um} µm", **bar_style))
    axes.set_axis_off()


def _draw_strip(
    axes: Axes, straightened: StraightenedBranch, colours: dict[int, Colour], limits_um: tuple[float, float]
) -> None:
    """Draw the straightened image and its outlines between two distances from the root."""
    from matplotlib.collections import LineCollection

    extent = *straightened.distances_um[[0, -1]], *straightened.offsets_um[[-1, 0]]
    axes.imshow(_normalize_intensity(straightened.intensity), cmap="gray", vmin=0, vmax=1, extent=extent)
    for spine, (head_um, contours_um) in straightened.spines.items():
        axes.add_collection(LineCollection([line[:, ::-1] for line in contours_um], colors=[colours[spine]], lw=0.6))
        if not contours_um:
            axes.plot(*head_um[::-1], "+", color=colours[spine], ms=4)
    axes.set(xlim=limits_um, ylim=(HALF_WIDTH_UM, -HALF_WIDTH_UM), yticks=[])
    axes.tick_params(labelsize=8)
    axes.spines.left.set_visible(False)
    axes.spines.bottom.set_bounds(limits_um[0], min(limits_um[1], extent[1]))
    axes.set_xticks([tick for tick in axes.get_xticks() if limits_um[0] <= tick <= min(limits_um[1], extent[1])])


def _draw_spine_numbers(axes: Axes, straightened: StraightenedBranch, colours: dict[int, Colour]) -> None:
    """Write the number of each spine whose head is within the limits of `axes`, with a leader line."""
    start_um, end_um = axes.get_xlim()
    heads_um = {spine: head for spine, (head, _) in straightened.spines.items() if start_um <= head[1] <= end_um}
    columns = slice(*np.searchsorted(straightened.distances_um, (start_um, end_um)))
    if not heads_um or columns.start == columns.stop:
        return
    origin_um = straightened.offsets_um[0], straightened.distances_um[columns.start]
    heads_px = (np.array(list(heads_um.values())) - origin_um) / PITCH_UM
    sizes_px = np.array([(1, len(str(spine))) for spine in heads_um]) * _DIGIT_SIZE_UM / PITCH_UM
    foreground = compute_foreground(straightened.intensity[:, columns])
    layout = place_labels(heads_px, HEAD_RADIUS_UM / PITCH_UM, sizes_px, foreground, _MAX_NUMBER_GAP_UM / PITCH_UM)
    spines = list(heads_um)
    for index in layout.placed_indices:
        colour = colours[spines[index]]
        y_um, x_um = layout.centres[index] * PITCH_UM + origin_um
        axes.text(x_um, y_um, str(spines[index]), color=colour, size=_NUMBER_SIZE_POINTS, ha="center", va="center")
        y_um, x_um = (layout.leaders[index] * PITCH_UM + origin_um).T
        axes.plot(x_um, y_um, color=colour, lw=0.3)


def _draw_class_counts(axes: Axes, classes: pd.Series) -> None:
    """Draw a bar for each class, which is also the legend of the outlines' colours."""
    counts = classes.value_counts().reindex(list(CLASS_COLOURS), fill_value=0)
    bars = axes.barh(list(CLASS_COLOURS), counts, color=list(CLASS_COLOURS.values()))
    axes.bar_label(bars, padding=2, fontsize="small")
    axes.set(xlabel="Spines", xlim=(0, 1.4 * max(counts.max(), 1)))
    axes.invert_yaxis()


def _draw_histogram(axes: Axes, values: pd.Series, label: str) -> None:
    """Draw the distribution of `values`, with their median."""
    values = values.dropna()
    axes.set(xlabel=label, ylabel="Spines")
    axes.locator_params(axis="y", integer=True)
    if len(values):
        axes.hist(values, _HISTOGRAM_BIN_COUNT, range=(min(values.min(), 0), values.max()), color="grey")
        axes.axvline(values.median(), color="black", lw=0.8, ls=":")
        axes.set_title(f"median {values.median():.2g}", fontsize="small", pad=2)


def _normalize_intensity(intensity: Array) -> Array:
    """Return `intensity` from 0 to 1 for display, with missing pixels black."""
    low, high = compute_contrast_limits(intensity)
    return np.asarray(np.nan_to_num((intensity.astype(np.float32) - low) / (high - low)).clip(0, 1) ** DISPLAY_GAMMA)
