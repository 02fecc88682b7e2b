"""Extracts the outline network's input from a frame."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.image.grid import MICRON, Grid
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.networks.outline_inputs import NEIGHBOUR_SIGMA_UM, WIDE_WINDOW_SIDE
from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.patch import Patch

FOCAL_SIGMA_UM = 1.0
"""σ of the axial weights that project a stack about a head's depth, as in training."""
SAME_HEAD_DISTANCE_GRID = 0.4 * MICRON
"""Two positions that are nearer than this are on one head."""
NEIGHBOUR_DEPTH_UM = 2.0
"""A head further above or below contributes little to the window."""


def locate_heads(segmentations: Iterable[Segmentation], grid: Grid) -> Array:
    """Collect the head positions of the spines that are present.

    Parameters
    ----------
    segmentations : iterable of Segmentation
        Of one frame.
    grid : Grid
        Maps the image's pixels to the working grid.

    Returns
    -------
    (n, 3) ndarray
        z in slices, then y and x on the working grid.
    """
    positions = [segmentation.position for segmentation in segmentations if segmentation.state == "present"]
    heads = np.reshape([(position.z_slices, position.y_px, position.x_px) for position in positions], (-1, 3))
    return np.column_stack([heads[:, 0], grid.to_grid(heads[:, 1:])])


def find_neighbours(heads: Array, centres_grid: Sequence[Array]) -> list[Array]:
    """Select the heads that can appear in the windows about each position, other than one at that very position.

    Parameters
    ----------
    heads : (n, 3) ndarray
        As `locate_heads` returns them.
    centres_grid : sequence of (2,) ndarray
        (y, x) on the working grid.

    Returns
    -------
    list of (k, 3) ndarray
        Rows of `heads`, for each centre.
    """
    # The radius allows for a window that is moved along the spine.
    indices = KDTree(heads[:, 1:]).query_ball_point(centres_grid, WIDE_WINDOW_SIDE, p=np.inf)
    nearby_heads = [heads[rows] for rows in indices]
    return [nearby[(nearby[:, 1:] != centre).any(1)] for nearby, centre in zip(nearby_heads, centres_grid, strict=True)]


def extract_input_window(
    binned: BinnedFrame, head_grid: Array, z_slices: float, other_heads: Array, side: int
) -> Patch:
    """Extract the channels that `Segmenter.predict` takes, centred on a head.

    Parameters
    ----------
    binned : BinnedFrame
        The frame on the working grid.
    head_grid : (2,) ndarray
        Head position (y, x) on the working grid.
    z_slices : float
        Depth of the head.
    other_heads : (n, 3) ndarray
        As `locate_heads` returns them. The head itself may be among them.
    side : int
        In grid pixels.

    Returns
    -------
    Patch
        With (3, side, side) float32 values: normalized intensity, validity, and the neighbours' heads.
    """
    y, x = head_grid.tolist()
    top, left = round(y - (side - 1) / 2), round(x - (side - 1) / 2)
    planes = np.zeros((3, side, side), np.float32)
    box = Patch(top, left, planes[0])
    first_slice, stack, observed = binned.crop_stack(box, z_slices, 2.5 * FOCAL_SIGMA_UM)
    _project_stack(stack, observed, z_slices - first_slice, binned.z_step, planes)
    _draw_neighbours(np.ascontiguousarray(other_heads, float), float(z_slices), y, x, top, left, binned.z_step, planes)
    return Patch(top, left, planes)


@jit
def _project_stack(stack: Array, observed: Array, z_slices: float, z_step_um: float, planes: Array) -> None:
    """Fill the first two of the zeroed `planes` with the normalized weighted mean of the slices, and its validity."""
    slice_count, row_count, column_count = stack.shape
    nearest_offset = min(max(round(z_slices), 0), slice_count - 1) - z_slices
    for z in range(slice_count):
        squared_depth_um = ((z - z_slices) ** 2 - nearest_offset**2) * z_step_um**2
        weight = np.float32(math.exp(-0.5 * squared_depth_um / FOCAL_SIGMA_UM**2))
        for row in range(row_count):
            for column in range(column_count):
                planes[0, row, column] += weight * stack[z, row, column]
                planes[1, row, column] += weight * observed[z, row, column]
    max_coverage = max_intensity = np.float32(1e-30)
    for row in range(row_count):
        for column in range(column_count):
            max_coverage = max(max_coverage, planes[1, row, column])
    for row in range(row_count):
        for column in range(column_count):
            is_valid = planes[1, row, column] > 0.5 * max_coverage
            planes[0, row, column] = planes[0, row, column] / planes[1, row, column] if is_valid else 0
            planes[1, row, column] = is_valid
            max_intensity = max(max_intensity, abs(planes[0, row, column]))
    for row in range(row_count):
        for column in range(column_count):
            planes[0, row, column] /= max_intensity


@jit
def _draw_neighbours(
    heads: Array, z_slices: float, y: float, x: float, top: int, left: int, z_step_um: float, planes: Array
) -> None:
    """Fill the last of `planes` with the maximum of Gaussians at the `heads` that are near (`y`, `x`) but not on it."""
    side = planes.shape[1]
    sigma = NEIGHBOUR_SIGMA_UM * MICRON
    for index in range(len(heads)):
        dy, dx = heads[index, 1] - y, heads[index, 2] - x
        is_in_window = max(abs(dy), abs(dx)) < side / 2
        is_in_window &= abs(heads[index, 0] - z_slices) * z_step_um < NEIGHBOUR_DEPTH_UM
        if is_in_window and dy**2 + dx**2 > SAME_HEAD_DISTANCE_GRID**2:
            head_row, head_column = y + dy - top, x + dx - left
            for row in range(max(int(head_row - 4 * sigma), 0), min(int(head_row + 4 * sigma) + 1, side)):
                for column in range(max(int(head_column - 4 * sigma), 0), min(int(head_column + 4 * sigma) + 1, side)):
                    value = math.exp(-0.5 * ((row - head_row) ** 2 + (column - head_column) ** 2) / sigma**2)
                    planes[2, row, column] = max(planes[2, row, column], np.float32(value))
