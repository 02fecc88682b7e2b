"""Extends the 2D mask of a spine to a 3D label in a z-stack."""

import math
from dataclasses import replace

import numpy as np
from scipy import ndimage

from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.numerics.compiled import Array

_SMOOTHING_SIGMA_GRID = 0.12 * MICRON  # within a slice
_HEAD_RADIUS_GRID = 0.3 * MICRON
_DEPTH_SIGMA_UM = 0.9  # of a spine about the line from its head to its base
_MAX_HALF_DEPTH_UM = 2.0


def segment_slices(
    segmentation: Segmentation, binned: BinnedFrame, base_grid: Array, base_z_slices: float
) -> Segmentation:
    """Find a spine's mask in each slice, from the fluorescence of the stack.

    At each pixel of the 2D mask, the label covers the brightest slice near the line from the head to the base, and
    the contiguous slices that exceed half the local maximum.

    Parameters
    ----------
    segmentation : Segmentation
        With a mask and a depth.
    binned : BinnedFrame
        The z-stack on the working grid.
    base_grid : (2,) ndarray
        Position (y, x) of the spine's base on the working grid.
    base_z_slices : float
        Depth of the base.

    Returns
    -------
    Segmentation
        With `depth.voxels` and its range of slices set.
    """
    mask = segmentation.mask
    depth = segmentation.depth
    assert mask
    assert depth
    grid = binned.series.grid
    box = grid.compute_coverage(mask, 3)
    middle_z_slices = (depth.head_z_slices + base_z_slices) / 2
    half_depth_um = abs(base_z_slices - depth.head_z_slices) * binned.z_step / 2 + _MAX_HALF_DEPTH_UM
    first_slice, stack, _ = binned.crop_stack(box, middle_z_slices, half_depth_um)
    stack = ndimage.gaussian_filter(stack, _SMOOTHING_SIGMA_GRID, axes=(1, 2))

    # The axial profile at each pixel of the mask: (slice_count, pixel_count).
    positions_grid = grid.to_grid(np.argwhere(mask.values) + np.array([mask.top, mask.left]))
    positions_in_box = (positions_grid - (box.top, box.left)).T
    profiles = np.array([ndimage.map_coordinates(plane, positions_in_box, order=1, mode="nearest") for plane in stack])

    head_grid = grid.to_grid(segmentation.position.yx_px)
    length_grid = math.dist(head_grid, base_grid) + 1e-9
    axis_offsets_grid = (positions_grid - head_grid) @ (base_grid - head_grid) / length_grid
    neck_fractions = np.clip((axis_offsets_grid - _HEAD_RADIUS_GRID) / max(length_grid - _HEAD_RADIUS_GRID, 1), 0, 1)
    expected_z_slices = depth.head_z_slices + (base_z_slices - depth.head_z_slices) * neck_fractions
    slices = np.arange(first_slice, first_slice + len(stack))[:, None]
    depth_weights = np.exp(-0.5 * ((slices - expected_z_slices) * binned.z_step / _DEPTH_SIGMA_UM) ** 2)
    peak_slices = first_slice + ((profiles.clip(0) + 1e-9) * depth_weights).argmax(0)

    peaks = np.zeros(mask.values.shape, np.float32)
    peaks[mask.values] = profiles[peak_slices - first_slice, np.arange(len(positions_grid))]
    filter_size_px = 2 * np.round(_HEAD_RADIUS_GRID / grid.axis_zooms).astype(int) + 1
    local_peaks = ndimage.maximum_filter(peaks, filter_size_px)[mask.values]
    is_background = profiles < 0.5 * local_peaks
    is_background |= np.abs(slices - peak_slices) * binned.z_step > _MAX_HALF_DEPTH_UM
    # On each side of the peak, the label ends at the first background slice.
    is_excluded = np.logical_or.accumulate(is_background & (slices > peak_slices))
    is_excluded |= np.logical_or.accumulate((is_background & (slices < peak_slices))[::-1])[::-1]

    voxels = np.zeros((len(stack), *mask.values.shape), bool)
    voxels[:, mask.values] = ~is_excluded
    first_index, last_index = np.flatnonzero(voxels.any((1, 2)))[[0, -1]].tolist()
    depth = replace(
        depth,
        first_slice=first_slice + first_index,
        last_slice=first_slice + last_index,
        voxels=voxels[first_index : last_index + 1].copy(),
    )
    return replace(segmentation, depth=depth)
