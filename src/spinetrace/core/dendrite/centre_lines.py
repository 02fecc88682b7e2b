"""3D centre lines in one frame: those of the fitted shafts, and the image's evidence for any line.

A centre line is an (n, 4) float array of z, y, x and radius in µm, in the coordinates of `DendriteTree`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from spinetrace.core.dendrite.depth_profile import estimate_depth_profile
from spinetrace.core.dendrite.tree import DEPTH_WEIGHT, NODE_SPACING_UM, compute_arc_lengths, resample_line
from spinetrace.core.dendrite.tube import Tube
from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.image.grid import GRID_PITCH_UM, MICRON
from spinetrace.core.image.missing_data import find_true_runs
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Criteria for the spans of a fitted shaft that are a dendrite."""

    min_length_um: float = 2.0
    min_focus_fraction: float = 0.45  # of the brightest slice: a darker path is changing to another dendrite's depth
    min_end_fraction: float = 0.3  # of the line's intensity: a darker end has overshot the tip
    duplicate_distance_um: float = 0.6  # a line this near to an earlier one follows the same shaft
    depth_band_um: float = 2.5  # around a first estimate of the depth: excludes a dendrite that crosses
    sampling_radius_um: float = 0.15  # intensities are means over a cross of this radius
    flank_distance_um: float = 1.8  # from the centre line: beyond a thick shaft and the bases of its spines
    min_flank_ratio: float = 1.4  # of the intensity on a dendrite to that at its flanks
    min_snr: float = 3.0  # of the difference between those two


PARAMETERS = Parameters()


def get_voxel_size(series: Series) -> tuple[float, float, float]:
    """Return the z step, pixel height and pixel width of `series` in µm."""
    return series.z_step, *series.grid.pixel_sizes


def convert_grid_to_um(series: Series, points_grid: Array) -> Array:
    """Convert (..., 2) y and x from grid pixels to µm from the centre of the first pixel."""
    return np.asarray(series.grid.to_pixels(points_grid) * series.grid.pixel_sizes)


def convert_um_to_grid(series: Series, points_um: Array) -> Array:
    """Convert (..., 2) y and x from µm to grid pixels. The inverse of `convert_grid_to_um`."""
    return series.grid.to_grid(points_um / series.grid.pixel_sizes)


def is_inside_image(series: Series, points_um: Array) -> Array:
    """Return (n,) bool: whether each of the points (n, 3) in µm lies in a voxel of `series`."""
    points_px = points_um / get_voxel_size(series)
    return np.asarray(((points_px >= -0.5) & (points_px <= np.subtract(series.shape[1:], 0.5))).all(1))


def convert_tube(series: Series, tube: Tube, depths_slices: Array) -> Array:
    """Return the centre line of `tube`, point for point, at the depths `depths_slices` (n,)."""
    radii_um = tube.edge_radius * tube.width * GRID_PITCH_UM
    return np.column_stack([depths_slices * series.z_step, convert_grid_to_um(series, tube.line), radii_um])


def sample_intensity(binned: BinnedFrame, points_um: Array) -> Array:
    """Return (n,): the intensity above the slice's median at the points (n, 3 or more), interpolated along z."""
    section = _sample_section(binned, points_um)
    coordinates = [points_um[:, 0] / binned.z_step, np.arange(len(points_um))]
    return np.asarray(ndimage.map_coordinates(section, coordinates, order=1, mode="nearest"))


def detect_ridge(binned: BinnedFrame, line: Array) -> Array:
    """Test where a line is significantly brighter than its flanks, as a dendrite is.

    Parameters
    ----------
    binned : BinnedFrame
        The frame that `line` refers to.
    line : (n, 4) float
        A centre line whose points are about `NODE_SPACING_UM` apart.

    Returns
    -------
    (n,) bool
        The result for a window of about 5 µm around each point.
    """
    tangents = np.gradient(ndimage.gaussian_filter1d(line[:, 1:3], 2, axis=0, mode="nearest"), axis=0)
    headings = np.arctan2(*tangents.T)
    normals = np.column_stack([np.zeros(len(line)), np.cos(headings), -np.sin(headings)])
    offsets_um = np.maximum(PARAMETERS.flank_distance_um, 2 * line[:, 3:]) * normals
    centre, left, right = (sample_intensity(binned, line[:, :3] + side * offsets_um) for side in (0, 1, -1))
    flanks = np.minimum(left, right) / 2 + np.maximum(left, right).clip(max=centre) / 2
    window_size = round(5 / NODE_SPACING_UM) + 1
    noise = 1.05 * np.median(np.abs(np.diff([left, right])))  # σ of one sample, from the differences of neighbours
    centre, flanks = ndimage.median_filter([centre, flanks], (1, window_size), mode="reflect")
    is_significant = centre - flanks.clip(0) > PARAMETERS.min_snr * noise / np.sqrt(min(window_size, len(line)) / 2)
    return np.asarray(is_significant & (centre > PARAMETERS.min_flank_ratio * flanks))


def extract_centre_lines(binned: BinnedFrame, tubes: Sequence[Tube], depths: Sequence[Array]) -> list[Array]:
    """Return the spans of fitted shafts that each follow one dendrite in 3D.

    Shafts are traced in a projection, so one may continue into another dendrite where the two cross, overshoot its
    tip, or repeat an earlier shaft.

    Parameters
    ----------
    binned : BinnedFrame
        The frame that `tubes` were fitted to.
    tubes : sequence of Tube
    depths : sequence of (points,) float
        The depth along each tube, in slices.

    Returns
    -------
    list of (n, 4) float
        Centre lines inside the image, with points at most `NODE_SPACING_UM` apart.
    """
    lines: list[Array] = []
    for tube, tube_depths in zip(tubes, depths, strict=True):
        tube_line = convert_tube(binned.series, tube, tube_depths.clip(0, binned.series.slice_count - 1))
        is_valid = is_inside_image(binned.series, tube_line[:, :3])
        if lines:
            is_valid &= compute_line_distances(lines, tube_line) > PARAMETERS.duplicate_distance_um
        for span in _iterate_spans(tube_line, is_valid):
            for focused_span in _iterate_spans(span, _is_in_focus(binned, span)):
                line = _trim_dark_ends(binned, focused_span)
                if _is_long_enough(line):
                    lines.append(resample_line(refine_depths(binned, line)))
    return lines


def compute_line_distances(lines: Sequence[Array], points_um: Array) -> Array:
    """Return (n,): the distance in µm from each point (n, 3 or more) to the nearest point of any of `lines`."""
    weights = [DEPTH_WEIGHT, 1, 1]
    line_points_um = np.vstack([np.empty((0, 3)), *(line[:, :3] for line in lines)])
    return np.asarray(KDTree(line_points_um * weights).query(points_um[:, :3] * weights)[0])


def _sample_section(binned: BinnedFrame, points_um: Array) -> Array:
    """Return (slices, n): the intensity in every slice at the y and x of each point."""
    points_grid = convert_um_to_grid(binned.series, points_um[:, 1:3])
    offsets = PARAMETERS.sampling_radius_um * MICRON * np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
    return np.asarray(np.mean([binned.sample_along_line(points_grid + offset) for offset in offsets], axis=0))


def _is_long_enough(line: Array) -> bool:
    return bool(compute_arc_lengths(line[:, :3])[-1] >= PARAMETERS.min_length_um)


def _iterate_spans(line: Array, is_valid: Array) -> Iterator[Array]:
    """Yield each run of valid points of `line` that is long enough."""
    return filter(_is_long_enough, (line[start:stop] for start, stop in find_true_runs(is_valid)))


def _is_in_focus(binned: BinnedFrame, line: Array) -> Array:
    """Return (n,) bool: False where `line` is dark although the image is bright at another depth."""
    peaks = ndimage.gaussian_filter1d(_sample_section(binned, line), 0.3 * MICRON, axis=1).max(0)
    intensity = ndimage.gaussian_filter1d(sample_intensity(binned, line), 0.3 * MICRON)
    return np.asarray(intensity >= PARAMETERS.min_focus_fraction * np.minimum(peaks, np.median(intensity)).clip(0))


def _trim_dark_ends(binned: BinnedFrame, line: Array) -> Array:
    """Return `line` from its first to its last bright point."""
    intensity = ndimage.gaussian_filter1d(sample_intensity(binned, line), 0.2 * MICRON)
    bright_indices = np.flatnonzero(intensity >= PARAMETERS.min_end_fraction * np.median(intensity))
    return line[bright_indices[0] : bright_indices[-1] + 1] if len(bright_indices) else line[:1]


def refine_depths(binned: BinnedFrame, line: Array) -> Array:
    """Return `line` (n, 3 or more), whose points are a grid pixel apart, at the intensity centroid along z."""
    if not binned.is_stack:
        return line
    section = _sample_section(binned, line)
    is_in_band = np.abs(np.arange(len(section))[:, None] * binned.z_step - line[:, 0]) <= max(
        PARAMETERS.depth_band_um, binned.z_step
    )
    depths_slices = estimate_depth_profile(section * is_in_band, binned.z_step).clip(0, len(section) - 1)
    return np.column_stack([depths_slices * binned.z_step, line[:, 1:]])
