"""The figure of an uncaging experiment: a filmstrip of each stimulated spine, over the mean change of each role."""

from typing import TYPE_CHECKING

import numpy as np

from spinetrace.analysis.plasticity import ROLES
from spinetrace.analysis.results import Result
from spinetrace.core.numerics.patch import Patch
from spinetrace.plotting.figures import FigureSpecification
from spinetrace.plotting.overlays import compute_contrast_limits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ROLE_COLOURS = dict(zip(ROLES, ("#d55e00", "#0072b2", "#8a8a8a"), strict=True))
_FIGURE_WIDTH_INCHES = 5.5
_GRAPH_HEIGHT_INCHES = 2.6
_MAX_TILE_COUNT = 6  # per filmstrip
_MAX_FILMSTRIP_COUNT = 4
_CROP_SIDE_UM = 4.5
_SCALE_BAR_UM = 1.0


def make_plasticity_figure(result: Result) -> FigureSpecification:
    """Return the figure, with filmstrips of up to four stimulated spines that are not excluded.

    Parameters
    ----------
    result : Result
        Must have an experiment.
    """
    assert result.experiment
    state = result.state
    times = result.series.frame_times - result.experiment.stimulus
    frames = _select_frames(times.round(6))
    spines = [
        spine for spine in result.experiment.stimulated if spine in state.seeds and spine not in state.exclusions
    ][:_MAX_FILMSTRIP_COUNT]
    filmstrips_height_inches = len(spines) * 0.9 * _FIGURE_WIDTH_INCHES / _MAX_TILE_COUNT + 0.2

    def draw_figure(figure: Figure) -> None:
        filmstrip_panel, graph_panel = figure.subfigures(
            2, height_ratios=(filmstrips_height_inches, _GRAPH_HEIGHT_INCHES), squeeze=False
        ).flat
        _draw_means(graph_panel.subplots(), result)
        if spines:
            tiles = filmstrip_panel.subplots(len(spines), len(frames), squeeze=False)
            for row, spine in zip(tiles, spines, strict=True):
                _draw_filmstrip(list(row), result, spine, frames)
            for tile, time in zip(tiles[0], times[frames], strict=True):
                time_label = f"{time + 0.0:+.3g}".replace("-", "−").replace("+0", "0" if abs(time) < 1e-6 else "+0")
                tile.set_title(f"{time_label} {result.series.time_unit}", fontsize="small", pad=3)

    return FigureSpecification(draw_figure, (_FIGURE_WIDTH_INCHES, filmstrips_height_inches + _GRAPH_HEIGHT_INCHES))


def _select_frames(times: np.ndarray) -> list[int]:
    """Return the first frame, the last before the stimulus, and evenly spaced frames from the stimulus on."""
    stimulus_frame = min(int(np.searchsorted(times, 0)), len(times) - 1)
    baseline_frames = {0, max(stimulus_frame - 1, 0)}
    return sorted(
        baseline_frames
        | set(
            np.linspace(stimulus_frame, len(times) - 1, _MAX_TILE_COUNT - len(baseline_frames))
            .round()
            .astype(int)
            .tolist()
        )
    )


def _draw_filmstrip(tiles: list[Axes], result: Result, spine: int, frames: list[int]) -> None:
    """Draw one spine's crops on a common linear grey scale, so that their intensities are comparable."""
    series = result.series
    pixel_sizes_um = np.array(result.series.grid.pixel_sizes)
    crop_shape = np.round(_CROP_SIDE_UM / pixel_sizes_um).astype(int)
    crops = []
    for frame in frames:
        segmentation = result.state.segmentations.get((spine, frame))
        position = (segmentation or result.state.seeds[spine]).position
        window = Patch(
            round(position.y_px - crop_shape[0] / 2), round(position.x_px - crop_shape[1] / 2), np.empty(crop_shape)
        )
        image = series.compute_max_projection(
            frame, segmentation.depth.slices if segmentation and segmentation.depth else None
        )
        crops.append(window.crop_image(image))
    values = np.stack(crops)
    low, high = compute_contrast_limits(values[values != 0])
    for tile, image in zip(tiles, crops, strict=True):
        tile.imshow(np.nan_to_num(image), "gray", vmin=low, vmax=high, extent=(0, 1, 0, 1), interpolation="none")
        tile.set(xticks=[], yticks=[], frame_on=False, xlim=(0, 1), ylim=(0, 1))
    tiles[0].set_ylabel(f"Spine {spine}", fontsize="small")
    tiles[0].plot(0.5, 0.5, "o", ms=17, mfc="none", color=ROLE_COLOURS["stimulated"])
    if series.pixel_sizes and series.has_physical_grid:
        from matplotlib.patheffects import withStroke

        bar_fraction = _SCALE_BAR_UM / (crop_shape[1] * pixel_sizes_um[1])
        stroke_effects = [withStroke(linewidth=3.2, foreground="black")]
        tiles[-1].plot(
            [0.92 - bar_fraction, 0.92],
            [0.08] * 2,
            "w",
            lw=2,
            solid_capstyle="butt",
            path_effects=stroke_effects,
            gid="bar",
        )
        text_box = {"facecolor": "black", "alpha": 0.5, "pad": 0.5, "lw": 0}
        tiles[-1].text(
            0.92 - bar_fraction / 2, 0.15, f"{_SCALE_BAR_UM:g} µm", color="white", size=6, ha="center", bbox=text_box
        )


def _draw_means(axes: Axes, result: Result) -> None:
    """Plot the mean ± SEM of ΔV/V₀ for each role."""
    table = result.tables()["change"]
    for role, colour in ROLE_COLOURS.items():
        rows = table[table.role == role]
        if spine_count := rows.dropna(subset="change").spine.nunique():
            changes = rows.groupby("time").change
            mean = 100 * changes.agg("mean")
            standard_error = 100 * changes.agg("sem")
            axes.fill_between(mean.index, mean - standard_error, mean + standard_error, color=colour, alpha=0.25, lw=0)
            axes.plot(
                mean.index, mean, "o-", color=colour, ms=3, lw=1.4, label=f"{role.capitalize()} (n = {spine_count})"
            )
    axes.axhline(0, color="grey", lw=0.8, ls=":")
    axes.axvline(0, color="grey", lw=0.8, ls=":")
    axes.set(xlabel=f"Time from the stimulus ({result.series.time_unit})", ylabel="ΔV/V₀ (%), mean ± SEM")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")
