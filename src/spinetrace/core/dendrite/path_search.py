"""Traces a branch between two points, as the path of least cost through the stack (Dijkstra's algorithm)."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.dendrite.centre_lines import (
    convert_grid_to_um,
    convert_um_to_grid,
    refine_depths,
    sample_intensity,
)
from spinetrace.core.dendrite.tree import NODE_SPACING_UM, resample_line
from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.image.grid import GRID_PITCH_UM, MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch


class Parameters(NamedTuple):
    """Fixed parameters of the search."""

    min_margin_um: float = 6.0  # around the two points, within which the path may curve
    margin_fraction: float = 0.25  # of their distance, if that is more
    depth_margin_um: float = 6.0
    min_stride: int = 3  # grid pixels in a voxel of the search
    max_voxel_count: int = 2_000_000  # a larger region is searched in larger voxels, which limits the time
    smoothing_sigma_um: float = 0.8  # along the path: removes the steps of the voxels
    edge_fraction: float = 0.3  # of the peak intensity, at the shaft's edge
    max_radius_um: float = 2.0


PARAMETERS = Parameters()


def trace_brightest_path(binned: BinnedFrame, start_um: Array, end_um: Array) -> Array:
    """Trace the centre line between two points. The cost of a step is its length over the squared intensity.

    Parameters
    ----------
    binned : BinnedFrame
        The frame that the points refer to.
    start_um, end_um : (3,) float
        z, y and x, inside the image.

    Returns
    -------
    (n, 4) float
        z, y, x and radius in µm, from `start_um` to `end_um`.
    """
    from skimage.graph import MCP_Geometric  # slow to import

    ends_um = np.array([start_um, end_um])
    intensity, first_slice, corner_grid, stride = _crop_region(binned, ends_um)
    ends_grid = convert_um_to_grid(binned.series, ends_um[:, 1:])
    end_voxels = np.column_stack([ends_um[:, 0] / binned.z_step - first_slice, (ends_grid - corner_grid) / stride])
    start_voxel, end_voxel = map(tuple, end_voxels.round().clip(0, np.subtract(intensity.shape, 1)).astype(int))
    # The cost levels off above the intensity of the dimmer end, or the path would detour along a brighter dendrite.
    reference = max(min(intensity[start_voxel], intensity[end_voxel]), 0.02 * intensity.max(), 1e-30)
    costs = 0.25 + 1 / (intensity.clip(0) / reference + 0.05) ** 2
    search = MCP_Geometric(costs, sampling=(binned.z_step, *[stride * GRID_PITCH_UM] * 2))
    search.find_costs([start_voxel], [end_voxel])
    voxels = np.array(search.traceback(end_voxel), float)
    lateral_um = convert_grid_to_um(binned.series, voxels[:, 1:] * stride + corner_grid)
    path_um = np.column_stack([(voxels[:, 0] + first_slice) * binned.z_step, lateral_um])
    path_um = _smooth_line(resample_line(np.vstack([start_um, path_um[1:-1], end_um])))
    path_um = resample_line(refine_depths(binned, resample_line(path_um, GRID_PITCH_UM)))
    return np.column_stack([path_um, np.full(len(path_um), estimate_radius(binned, path_um))])


def estimate_radius(binned: BinnedFrame, points_um: Array) -> float:
    """Return the distance in µm from the line `points_um` (n, 3) at which the median intensity falls to the edge's."""
    headings = np.arctan2(*np.gradient(points_um[:, 1:3], axis=0).T)
    normals = np.column_stack([np.zeros(len(headings)), np.cos(headings), -np.sin(headings)])
    distances_um = np.arange(0, PARAMETERS.max_radius_um, GRID_PITCH_UM)
    profile = [
        np.median([sample_intensity(binned, points_um + side * distance * normals) for side in (-1, 1)])
        for distance in distances_um
    ]
    radius_um = np.interp(-PARAMETERS.edge_fraction * profile[0], -np.minimum.accumulate(profile), distances_um)
    return max(float(radius_um), GRID_PITCH_UM)


def _crop_region(binned: BinnedFrame, ends_um: Array) -> tuple[Array, int, Array, int]:
    """Return the downsampled stack around two points, its first slice, its first voxel on the grid, and its stride."""
    ends_grid = convert_um_to_grid(binned.series, ends_um[:, 1:])
    distance_um = math.dist(*ends_um[:, 1:])
    margin = MICRON * max(PARAMETERS.min_margin_um, PARAMETERS.margin_fraction * distance_um)
    top_left = (ends_grid.min(0) - margin).clip(0).astype(int)
    bottom_right = np.minimum(ends_grid.max(0) + margin, binned.sum_projection.signal.shape).astype(int)
    box = Patch(int(top_left[0]), int(top_left[1]), np.empty(bottom_right - top_left, bool))
    radius_um = float(np.ptp(ends_um[:, 0])) / 2 + PARAMETERS.depth_margin_um
    first_slice, intensity, _ = binned.crop_stack(box, float(ends_um[:, 0].mean()) / binned.z_step, radius_um)
    stride = max(PARAMETERS.min_stride, math.ceil(math.sqrt(intensity.size / PARAMETERS.max_voxel_count)))
    smoothed = ndimage.gaussian_filter(intensity, (0.3 / binned.z_step, 0.8 * stride, 0.8 * stride))
    return smoothed[:, ::stride, ::stride], first_slice, top_left, stride


def _smooth_line(points_um: Array) -> Array:
    """Smooth evenly spaced points. Odd reflection keeps both ends in place."""
    sigma = PARAMETERS.smoothing_sigma_um / NODE_SPACING_UM
    margin = math.ceil(4 * sigma)
    padded = np.pad(points_um, ((margin, margin), (0, 0)), "reflect", reflect_type="odd")
    return np.asarray(ndimage.gaussian_filter1d(padded, sigma, axis=0)[margin:-margin])
