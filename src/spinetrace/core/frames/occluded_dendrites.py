"""Dendrites in a z-stack that a brighter dendrite occludes in the maximum projection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spinetrace.core.dendrite.depth_profile import estimate_depth_profile
from spinetrace.core.dendrite.shaft import find_shafts
from spinetrace.core.dendrite.tube import Tube
from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Fixed parameters of the search for occluded shafts."""

    axial_radius_um: float = 2.5  # extent of a shaft's intensity above and below its centre line
    lateral_radius_grid: int = round(1.5 * MICRON)  # the same, in the image plane
    min_intensity_fraction: float = 0.15  # of the brightest shaft
    min_peak_ratio: float = 1.3  # over the intensity at the flanks: out-of-focus background has no peak along z
    flank_distance_um: float = 1.5  # above and below the centre line


PARAMETERS = Parameters()


def find_occluded_shafts(binned: BinnedFrame, tubes: Sequence[Tube], depths: Sequence[Array]) -> list[Tube]:
    """Trace the projection again, excluding the voxels of the known shafts.

    Parameters
    ----------
    binned : BinnedFrame
        A z-stack.
    tubes : sequence of Tube
        The known shafts, in the coordinates of `binned`.
    depths : sequence of (points,) float
        The depth along each of them, in slices.

    Returns
    -------
    list of Tube
        The additional shafts, identified by an `exclusion_radius` of −∞.
    """
    if not tubes or len(binned.source_planes) * binned.z_step < 2 * PARAMETERS.axial_radius_um:
        return []
    unoccupied = _find_unoccupied_voxels(binned, tubes, depths)
    min_brightness = PARAMETERS.min_intensity_fraction * max(np.median(tube.brightness) for tube in tubes)
    candidates = find_shafts(binned.compute_max_projection(unoccupied), min_brightness=min_brightness).tubes
    return [
        tube._replace(exclusion_radius=-np.inf)
        for tube in candidates
        if _has_axial_peak(
            binned, tube.line, estimate_depth_profile(binned.sample_along_line(tube.line, unoccupied), binned.z_step)
        )
    ]


def estimate_shaft_depths(binned: BinnedFrame, tubes: Sequence[Tube]) -> list[Array]:
    """Estimate the depth along each shaft. For occluded shafts, the voxels of the others are excluded.

    Parameters
    ----------
    binned : BinnedFrame
        A z-stack.
    tubes : sequence of Tube
        In the coordinates of `binned`.

    Returns
    -------
    list of (points,) float
        In slices, in the order of `tubes`.
    """
    depths = {
        index: estimate_depth_profile(binned.sample_along_line(tube.line), binned.z_step)
        for index, tube in enumerate(tubes)
        if tube.exclusion_radius >= 0
    }
    if occluded_indices := sorted(set(range(len(tubes))) - depths.keys()):
        unoccupied = _find_unoccupied_voxels(binned, [tubes[index] for index in depths], list(depths.values()))
        depths |= {
            index: estimate_depth_profile(binned.sample_along_line(tubes[index].line, unoccupied), binned.z_step)
            for index in occluded_indices
        }
    return [depths[index] for index in range(len(tubes))]


def _find_unoccupied_voxels(binned: BinnedFrame, tubes: Sequence[Tube], depths: Sequence[Array]) -> Array:
    """Return a (slices, height, width) mask of the voxels outside all `tubes`."""
    unoccupied = np.ones((len(binned.source_planes), *binned.sum_projection.signal.shape), bool)
    radii = np.array(
        [PARAMETERS.axial_radius_um / binned.z_step, PARAMETERS.lateral_radius_grid, PARAMETERS.lateral_radius_grid]
    )
    for tube, tube_depths in zip(tubes, depths, strict=False):
        points = np.column_stack([tube_depths, tube.line])[:: PARAMETERS.lateral_radius_grid // 3]
        boxes = np.c_[points - radii, points + radii + 1].round().clip(0).astype(int)
        for z, y, x, z_stop, bottom, right in boxes.tolist():
            unoccupied[z:z_stop, y:bottom, x:right] = False
    return unoccupied


def _has_axial_peak(binned: BinnedFrame, line: Array, depths: Array) -> bool:
    """Return whether `line` is brighter at `depths` than both above and below."""
    intensity = binned.sample_along_line(line)
    flank_slices = max(PARAMETERS.flank_distance_um / binned.z_step, 1)
    slice_indices = (
        (depths + np.array([[-flank_slices], [0], [flank_slices]])).round().clip(0, len(intensity) - 1).astype(int)
    )
    below, centre, above = np.take_along_axis(intensity, slice_indices, 0).mean(1)
    return bool(centre > PARAMETERS.min_peak_ratio * max(below, above))
