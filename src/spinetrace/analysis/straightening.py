"""Resamples the image along a branch, so that its centre line becomes a horizontal line."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import ndimage
from skimage.measure import find_contours

from spinetrace.analysis.results import Result
from spinetrace.core.dendrite.tree import Branch
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.numerics.compiled import Array

PITCH_UM = 0.08
"""The pixel size of a straightened image."""
HALF_WIDTH_UM = 3.6
"""From the centre line to the edge of a straightened image: beyond the tip of a long spine."""
_HALF_DEPTH_UM = 2.0  # of the slab about the centre line that is projected
_TANGENT_SIGMA_UM = 1.5  # smooths the direction, so that the normals of a tortuous line do not cross within the image
_SPINE_RANGE_UM = 4.0  # along the branch, within which a spine's pixels are sought on each side of its base


class StraightenedSpine(NamedTuple):
    """A spine in a straightened image. Coordinates are the lateral offset and the distance from the root, in µm.

    Attributes
    ----------
    head_um : (2,) float
        The centre of the head.
    contours_um : list of (points, 2) float
        The outline. Empty for a spine that has only a mark.
    """

    head_um: Array
    contours_um: list[Array]


@dataclass(frozen=True)
class StraightenedBranch:
    """The straightened image of one branch.

    Attributes
    ----------
    branch : Branch
        The branch.
    intensity : (offsets, distances) float32
        The maximum projection of a slab that follows the centre line in depth. NaN outside the image.
    offsets_um, distances_um : (offsets,) and (distances,) float
        The lateral offset of each row, and the 3D path distance from the root of each column.
    spines : dict of int to StraightenedSpine
        The spines of the branch that are present, by number.
    """

    branch: Branch
    intensity: Array
    offsets_um: Array
    distances_um: Array
    spines: dict[int, StraightenedSpine]


def straighten_branches(result: Result, branches: Iterable[Branch]) -> Iterator[StraightenedBranch]:
    """Yield the straightened image of each of `branches`, in the frame that `result.tree` refers to."""
    tree = result.tree
    stack = np.stack(result.series.corrector.read_planes(tree.frame))
    if stack.dtype == np.float16:  # scipy cannot interpolate it
        stack = stack.astype(np.float32)
    table = result.measurements
    rows = table[(table.frame == tree.frame) & (table.state == "present") & table.excluded.isna()]
    for branch in branches:
        yield _straighten_branch(result, stack, branch, rows[rows.branch == branch.number])


def _straighten_branch(result: Result, stack: Array, branch: Branch, rows: pd.DataFrame) -> StraightenedBranch:
    """Resample `stack`, (slices, height, width), and the segmentations of the spines in `rows`."""
    tree = result.tree
    node_distances_um = tree.path_distances_um[branch.node_indices]
    distances_um = np.linspace(node_distances_um[0], node_distances_um[-1], int(branch.length_um / PITCH_UM) + 2)
    nodes_um = tree.points_um[branch.node_indices]
    line_um = np.column_stack([np.interp(distances_um, node_distances_um, values) for values in nodes_um.T])
    tangents = ndimage.gaussian_filter1d(np.gradient(line_um[:, 1:], axis=0), _TANGENT_SIGMA_UM / PITCH_UM, axis=0)
    angles = np.arctan2(*tangents.T)
    normals = np.column_stack([np.cos(angles), -np.sin(angles)])
    offsets_um = np.linspace(-HALF_WIDTH_UM, HALF_WIDTH_UM, round(2 * HALF_WIDTH_UM / PITCH_UM) + 1)
    z_step_um, *pixel_sizes_um = tree.voxel_size_um
    grid_px = (line_um[:, 1:] + offsets_um[:, None, None] * normals) / pixel_sizes_um
    y_px, x_px = np.moveaxis(grid_px, -1, 0)
    intensity = np.full(y_px.shape, np.nan, np.float32)
    half_slice_count = round(_HALF_DEPTH_UM / z_step_um) if len(stack) > 1 else 0
    for slice_offset in range(-half_slice_count, half_slice_count + 1):
        z_slices = np.broadcast_to((line_um[:, 0] / z_step_um + slice_offset).clip(0, len(stack) - 1), y_px.shape)
        plane = ndimage.map_coordinates(stack, (z_slices, y_px, x_px), np.float32, order=1, cval=np.nan)
        intensity = np.fmax(intensity, plane)
    spines = {}
    for spine, distance_um in zip(rows.spine, rows.path_distance, strict=True):
        columns = slice(*np.searchsorted(distances_um, distance_um + np.array([-1, 1]) * _SPINE_RANGE_UM))
        segmentation = result.state.segmentations[spine, tree.frame]
        spines[spine] = _straighten_spine(segmentation, grid_px[:, columns], offsets_um, distances_um[columns])
    return StraightenedBranch(branch, intensity, offsets_um, distances_um, spines)


def _straighten_spine(
    segmentation: Segmentation, grid_px: Array, offsets_um: Array, distances_um: Array
) -> StraightenedSpine:
    """Map a segmentation onto `grid_px`, (offsets, distances, 2): the y and x that each straightened pixel shows."""

    def convert_to_um(indices: Array) -> Array:
        """Convert (n, 2) fractional rows and columns of the grid to offsets and distances."""
        axes = zip(indices.T, (offsets_um, distances_um), strict=True)
        return np.column_stack([np.interp(index, np.arange(len(values)), values) for index, values in axes])

    head_distances_px = np.linalg.norm(grid_px - segmentation.position.yx_px, axis=-1)
    head_um = convert_to_um(np.array([np.unravel_index(head_distances_px.argmin(), head_distances_px.shape)]))[0]
    mask = segmentation.mask
    if mask is None:
        return StraightenedSpine(head_um, [])
    coordinates = np.moveaxis(grid_px - (mask.top, mask.left), -1, 0)
    coverage = ndimage.map_coordinates(mask.values.astype(np.float32), coordinates, order=1, mode="grid-constant")
    contours = find_contours(np.pad(coverage, 1), 0.5)
    return StraightenedSpine(head_um, [convert_to_um(contour - 1) for contour in contours])
