"""The dendrite tree of a registered series: its automatic tracing, and its coordinates in any frame."""

from weakref import WeakKeyDictionary

import numpy as np

from spinetrace.core.dendrite.centre_lines import (
    convert_grid_to_um,
    convert_tube,
    convert_um_to_grid,
    extract_centre_lines,
    get_voxel_size,
)
from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.dendrite.tree_building import build_tree
from spinetrace.core.frames.motion import FrameMotion
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.numerics.compiled import Array

MAX_SHAFT_DISTANCE_UM = 1.2
"""A fitted shaft this near to a centre line of the tree is the same dendrite. It allows for a tracing by hand."""
NO_DENDRITE_MESSAGE = (
    "No dendrite was found in the image. Check the channel and the pixel size, or add a branch by its two ends."
)
# Each entry takes a frame's analysis to compute, and is small.
_automatic_trees: WeakKeyDictionary[SeriesModel, DendriteTree] = WeakKeyDictionary()
_shaft_lines: WeakKeyDictionary[SeriesModel, dict[int, list[Array]]] = WeakKeyDictionary()
_z_offsets: WeakKeyDictionary[SeriesModel, dict[tuple[int, int], float]] = WeakKeyDictionary()


def resolve_tree(series_model: SeriesModel, stored_tree: DendriteTree | None) -> DendriteTree:
    """Return the tree that applies to a series.

    Parameters
    ----------
    series_model : SeriesModel
        The registered series.
    stored_tree : DendriteTree or None
        The user's tree, which is converted to the current calibration. None gives the automatic tree, which is traced
        once, in the first frame of the main template.
    """
    if stored_tree is not None:
        return stored_tree.apply_calibration(get_voxel_size(series_model.series))
    if series_model not in _automatic_trees:
        _automatic_trees[series_model] = _trace_tree(series_model)
    return _automatic_trees[series_model]


def get_reference_frame(series_model: SeriesModel) -> int:
    """Return the frame that an automatic tree and an SWC file refer to: the first of the main template."""
    return min(series_model.templates[0].warps) if series_model.templates else 0


def get_shaft_lines(series_model: SeriesModel, frame: int) -> list[Array]:
    """Return the centre line (n, 4) in `frame` of each shaft of its template, point for point."""
    lines_by_frame = _shaft_lines.setdefault(series_model, {})
    if frame not in lines_by_frame:
        registered_frame = series_model.get_frame(frame)
        pairs = zip(registered_frame.full_decomposition.shafts.tubes, registered_frame.shaft_depths, strict=False)
        lines_by_frame[frame] = [convert_tube(series_model.series, tube, depths) for tube, depths in pairs]
    return lines_by_frame[frame]


def transform_points(series_model: SeriesModel, points_um: Array, source_frame: int, target_frame: int) -> Array:
    """Map points from one frame to another, following the motion of the tissue.

    Parameters
    ----------
    series_model : SeriesModel
        The registered series.
    points_um : (n, 3) float
        z, y and x in `source_frame`.
    source_frame, target_frame : int
        Frame indices.

    Returns
    -------
    (n, 3) float
        In µm. NaN if the two frames are not registered to the same template.
    """
    if source_frame == target_frame or not len(points_um):
        return points_um
    series = series_model.series
    source, target = series_model.get_alignment(source_frame), series_model.get_alignment(target_frame)
    if source.template is not target.template:
        return np.full(points_um.shape, np.nan)
    z_offsets = _z_offsets.setdefault(series_model, {})
    frames = source_frame, target_frame
    if series.is_stack and frames not in z_offsets:
        z_offsets[frames] = FrameMotion(*map(series_model.get_frame, frames)).z_offset
    points_grid = target.warp(source.warp.apply_inverse(convert_um_to_grid(series, points_um[:, 1:])))
    depths_um = points_um[:, 0] + z_offsets.get(frames, 0.0) * series.z_step
    return np.column_stack([depths_um, convert_grid_to_um(series, points_grid)])


def transform_nodes(series_model: SeriesModel, tree: DendriteTree, frame: int) -> Array:
    """Return (n, 3): the nodes of `tree` in slices and pixels of `frame`. NaN if that frame is not registered."""
    return np.asarray(transform_points(series_model, tree.points_um, tree.frame, frame) / tree.voxel_size_um)


def _trace_tree(series_model: SeriesModel) -> DendriteTree:
    """Link the shafts of the main template into trees."""
    frame = get_reference_frame(series_model)
    if not series_model.templates or not series_model.templates[0].shafts.tubes:
        return DendriteTree.create_empty(get_voxel_size(series_model.series), frame)
    registered_frame = series_model.get_frame(frame)
    tubes = registered_frame.full_decomposition.shafts.tubes
    depths = registered_frame.shaft_depths[: len(tubes)]
    _shaft_lines.setdefault(series_model, {})[frame] = [
        convert_tube(series_model.series, tube, tube_depths) for tube, tube_depths in zip(tubes, depths, strict=True)
    ]
    lines = extract_centre_lines(registered_frame.binned, tubes, depths)
    return build_tree(registered_frame.binned, lines, are_drawn=bool(registered_frame.alignment.template.drawn_lines))
