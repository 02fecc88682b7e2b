"""The user's corrections to the dendrite tree. Each is one undo step, or raises `InputError` and changes nothing.

A point is a `Seed`: a frame and a position in it, whose depth is optional. The first correction stores the whole tree
in the project. No correction removes a fitted shaft, so the volumes on a deleted branch stay valid.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from spinetrace.core.dendrite import tree_operations
from spinetrace.core.dendrite.centre_lines import (
    compute_line_distances,
    detect_ridge,
    get_voxel_size,
    is_inside_image,
)
from spinetrace.core.dendrite.path_search import estimate_radius, trace_brightest_path
from spinetrace.core.dendrite.tree import DEPTH_WEIGHT, DendriteTree, compute_arc_lengths, resample_line
from spinetrace.core.dendrite.tree_building import find_fork_node
from spinetrace.core.dendrite.tree_operations import find_nearest_node, snap_to_branch_end
from spinetrace.core.dendrite.tube import MAX_SPINE_DISTANCE
from spinetrace.core.errors import InputError
from spinetrace.core.frames.tree_mapping import (
    MAX_SHAFT_DISTANCE_UM,
    NO_DENDRITE_MESSAGE,
    get_reference_frame,
    get_shaft_lines,
    resolve_tree,
    transform_points,
)
from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.missing_data import find_true_runs
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.messages import Option
from spinetrace.core.numerics.compiled import Array
from spinetrace.project.change import Change
from spinetrace.project.change_builders import build_retracking_change
from spinetrace.project.project import Project
from spinetrace.project.state import TREE_KEY

_MAX_CLICK_DISTANCE_UM = 2.0  # to a centre line: the radius of a thick shaft, plus the error of a click
_OVERLAP_DISTANCE_UM = 1.0  # a new path this near to a branch runs along it
_MIN_BRANCH_LENGTH_UM = 2.0
_MAX_STRAIGHT_JOIN_UM = 3.0  # a longer gap is traced through the image
_MIN_RIDGE_FRACTION = 0.5  # of the length of a new line, which must lie on a dendrite
_MIN_REPORTED_LENGTH_UM = 1.0  # of a tracing outside the image
logger = logging.getLogger("spinetrace")


def get_tree(project: Project) -> DendriteTree:
    """Return the user's tree, or else the automatic one. It is empty if the objects are not spines."""
    if not project.object_kind.is_spine:
        return DendriteTree.create_empty(get_voxel_size(project.series))
    return resolve_tree(project.series_model, project.state.tree)


def find_branch(project: Project, point: Seed) -> int:
    """Return the number of the branch under `point`, or raise `InputError` if there is none."""
    tree = _require_tree(project)
    return int(tree.branch_numbers[_find_clicked_node(project, tree, point)])


def add_branch(project: Project, start: Seed, end: Seed) -> None:
    """Trace a branch between two points. Where it meets the tree it forks from it, or extends an end.

    Parameters
    ----------
    project : Project
        Modified in place. If no fitted shaft lies under the branch, one is added, and the spines near it are
        scheduled for tracking.
    start, end : Seed
        The ends of the branch. A branch that meets no other is a new tree, rooted at `start`.

    Raises
    ------
    InputError
        If no dendrite runs between the points, or the path is already in the tree.
    """
    _require_spine_objects(project)
    tree = get_tree(project)
    binned = project.series_model.get_frame(tree.frame).binned
    line = trace_brightest_path(binned, *(_locate_in_tree_frame(project, tree, point) for point in (start, end)))
    is_new = compute_line_distances([tree.points_um], line) > _OVERLAP_DISTANCE_UM
    first, stop = max(find_true_runs(is_new), key=lambda run: run[1] - run[0], default=(0, 1))
    length_um = compute_arc_lengths(line[first:stop, :3])[-1]
    if length_um < _MIN_BRANCH_LENGTH_UM:
        raise InputError(
            f"The path between those points adds under {_MIN_BRANCH_LENGTH_UM:g} µm to the tree. "
            "Give the two ends of a dendrite that is not traced yet."
        )
    if detect_ridge(binned, line[first:stop]).mean() < _MIN_RIDGE_FRACTION:
        raise InputError("No dendrite runs between those points. Put both on one shaft, in the slice that shows it.")
    start_node = find_fork_node(tree, line[first:stop][::-1]) if first > 0 else None
    end_node = find_fork_node(tree, line[first:stop]) if stop < len(line) else None
    if start_node is not None and end_node is not None and tree.tree_numbers[start_node] == tree.tree_numbers[end_node]:
        end_node = None  # a tree has no cycle
    new_tree = tree_operations.insert_line(tree, line[first:stop], start_node, end_node)
    _store_tree(project, f"Added a branch of {new_tree.length_um - tree.length_um:.1f} µm", new_tree, [line])


def cut_branch(project: Project, point: Seed) -> None:
    """Split a tree in two. Beside a fork, the branch under `point` is detached from the fork.

    Parameters
    ----------
    project : Project
        Modified in place.
    point : Seed
        On a branch.

    Raises
    ------
    InputError
        If `point` is on no branch, or at a free end.
    """
    tree = _require_tree(project)
    node = _find_clicked_node(project, tree, point)
    branch = tree.branches[tree.branch_numbers[node]]
    cut_node = snap_to_branch_end(tree, node)
    if tree.degrees[cut_node] == 1:
        raise InputError(f"That point is at the end of branch {branch.number}. Cut it further in, or delete it.")
    edge_node = int(branch.node_indices[1]) if cut_node == branch.node_indices[0] else cut_node
    _store_tree(project, f"Cut branch {branch.number}", tree_operations.detach_edge(tree, edge_node, cut_node))


def join_branches(project: Project, first: Seed, second: Seed) -> None:
    """Connect two trees, of which the longer keeps its root.

    Parameters
    ----------
    project : Project
        Modified in place.
    first, second : Seed
        A point on each tree. One near an end stands for that end, and any other becomes a fork.

    Raises
    ------
    InputError
        If a point is on no branch, or both are on one tree.
    """
    tree = _require_tree(project)
    first_node = _find_clicked_node(project, tree, first)
    second_node = _find_clicked_node(project, tree, second)
    if tree.tree_numbers[first_node] == tree.tree_numbers[second_node]:
        # Two trees that touch, as after a cut, are both under a click.
        is_other_tree = tree.tree_numbers != tree.tree_numbers[first_node]
        second_node, distance_um = _measure_click(project, tree, second, is_other_tree)
        if distance_um > _MAX_CLICK_DISTANCE_UM:
            raise InputError("Those points are connected already, and a tree has no loop. Cut it first.")
    nodes = [snap_to_branch_end(tree, node) for node in (first_node, second_node)]
    ends = np.column_stack([tree.points_um, tree.radii_um])[nodes]
    line = resample_line(ends)
    if np.linalg.norm(ends[1, :3] - ends[0, :3]) > _MAX_STRAIGHT_JOIN_UM:
        line = trace_brightest_path(project.series_model.get_frame(tree.frame).binned, *ends[:, :3])
    new_tree = tree_operations.insert_line(tree, line[1:-1], *nodes)
    description = f"Joined branches {tree.branch_numbers[first_node]} and {tree.branch_numbers[second_node]}"
    _store_tree(project, description, new_tree, [line])


def delete_branch(project: Project, branch: int) -> None:
    """Remove a branch from the tree. Its spines keep their measurements, but are not counted.

    Parameters
    ----------
    project : Project
        Modified in place.
    branch : int
        The branch number. The branches beyond it become a tree of their own.

    Raises
    ------
    InputError
        If there is no such branch.
    """
    tree = _require_tree(project)
    if branch not in tree.branches:
        raise InputError(f"There is no branch {branch}. The branches are numbered 1 to {len(tree.branches)}.")
    _store_tree(project, f"Deleted branch {branch}", tree_operations.remove_branch(tree, branch))


def set_root(project: Project, point: Seed) -> None:
    """Set the point of a tree from which path distances are measured.

    Parameters
    ----------
    project : Project
        Modified in place.
    point : Seed
        On a branch. Near an end or a fork it stands for that, and elsewhere it divides the branch in two.

    Raises
    ------
    InputError
        If `point` is on no branch.
    """
    tree = _require_tree(project)
    node = snap_to_branch_end(tree, _find_clicked_node(project, tree, point))
    _store_tree(project, f"Set the root of tree {tree.tree_numbers[node]}", tree_operations.move_root(tree, node))


def reset_tree(project: Project) -> None:
    """Discard all corrections to the tree, and any tracing that replaced it."""
    change = Change(trees=dict.fromkeys(project.state.trees), added_shafts=dict.fromkeys(project.state.added_shafts))
    for frame, lines_px in project.state.added_shafts.items():
        change |= _schedule_nearby_spines(project, frame, lines_px)
    project.apply_edit("Restored the automatic dendrite tree", change)


def set_tracing(project: Project, tracing: DendriteTree) -> None:
    """Replace the tree with a tracing from another program. Only the spines on it are then counted.

    Parameters
    ----------
    project : Project
        Modified in place. A shaft is fitted along each span of the tracing that has none.
    tracing : DendriteTree
        From `read_swc`: in µm, in the first frame. It is cropped to the image. For single planes its z is ignored.

    Raises
    ------
    InputError
        If the tracing lies outside the image, or on no dendrite.
    """
    _require_spine_objects(project)
    series_model = project.series_model
    frame = get_reference_frame(series_model)
    tree = _crop_tracing(project, replace(tracing, voxel_size_um=get_voxel_size(project.series), frame=frame))
    if not project.state.added_shafts and tree.has_same_branches(resolve_tree(series_model, None)):
        reset_tree(project)
        return
    binned = series_model.get_frame(frame).binned
    tree = _fill_missing_radii(binned, tree)
    lines = [resample_line(tree.get_centre_line(number)) for number in tree.branches]
    is_on_shaft = compute_line_distances(get_shaft_lines(series_model, frame), np.vstack(lines)) < MAX_SHAFT_DISTANCE_UM
    fraction = np.mean(is_on_shaft | np.concatenate([detect_ridge(binned, line) for line in lines]))
    if fraction < _MIN_RIDGE_FRACTION:
        raise InputError(
            t"The tracing from {Option('swc')} lies on no dendrite: only {fraction:.0%} of it is brighter than its "
            t"surroundings. Check that it is of this image and in µm, and check the pixel size and the z step."
        )
    _store_tree(project, f"Loaded a tracing of {tree.length_um:.1f} µm", tree, lines)


def _crop_tracing(project: Project, tracing: DendriteTree) -> DendriteTree:
    """Return the subdivided spans of `tracing` that are inside the image, or raise InputError if there is none."""
    series = project.series
    if not series.is_stack:
        tracing = tree_operations.merge_coincident_nodes(replace(tracing, points_um=tracing.points_um * [0, 1, 1]))
    tracing = tree_operations.subdivide_edges(tracing)
    tree = tree_operations.select_nodes(tracing, is_inside_image(series, tracing.points_um))
    size_um = np.multiply(series.shape[1:], tracing.voxel_size_um)
    if tracing.length_um < _MIN_BRANCH_LENGTH_UM:
        raise InputError(t"The tracing from {Option('swc')} is only {tracing.length_um:.2g} µm long. Give it in µm.")
    if tree.length_um < _MIN_BRANCH_LENGTH_UM:
        axes = (2, 1, 0) if series.is_stack else (2, 1)
        coordinates_um = tracing.points_um.T
        ranges = [
            f"{'zyx'[axis]} = {coordinates_um[axis].min():.1f} to {coordinates_um[axis].max():.1f}" for axis in axes
        ]
        size_text = " × ".join(f"{size_um[axis]:.1f}" for axis in axes)
        raise InputError(
            t"The tracing from {Option('swc')} lies outside the image: it spans {', '.join(ranges)}, and the image is "
            t"{size_text} µm. Give coordinates in µm from the image's first voxel."
        )
    if tracing.length_um - tree.length_um > _MIN_REPORTED_LENGTH_UM:
        logger.warning(
            "%.1f µm of the tracing's %.1f µm lie outside the image, and are left out. Path distances start where it "
            "enters the image.",
            tracing.length_um - tree.length_um,
            tracing.length_um,
        )
    return tree


def _fill_missing_radii(binned: BinnedFrame, tree: DendriteTree) -> DendriteTree:
    """Estimate the radius of each branch that has none, as in a path of SNT that was not fitted."""
    radii_um = tree.radii_um.copy()
    for branch in tree.branches.values():
        missing_nodes = branch.node_indices[radii_um[branch.node_indices] <= 0]
        if len(missing_nodes):
            radii_um[missing_nodes] = round(estimate_radius(binned, tree.points_um[branch.node_indices]), 3)
    return replace(tree, radii_um=radii_um)


def _store_tree(project: Project, description: str, tree: DendriteTree, new_lines: Sequence[Array] = ()) -> None:
    """Apply the edit that stores `tree`, and adds a shaft along each span of `new_lines` (n, 4) that has none."""
    change = Change(trees={TREE_KEY: tree})
    lines_px = tuple(line[:, 1:3] / tree.voxel_size_um[1:] for line in _find_unfitted_spans(project, tree, new_lines))
    if lines_px:
        change.added_shafts[tree.frame] = (*project.state.added_shafts.get(tree.frame, ()), *lines_px)
        change |= _schedule_nearby_spines(project, tree.frame, lines_px)
    project.apply_edit(description, change)


def _find_unfitted_spans(project: Project, tree: DendriteTree, lines: Sequence[Array]) -> Iterator[Array]:
    """Yield the spans of `lines` that are far from every fitted shaft, each extended to where it meets one."""
    if not lines:
        return
    distances_um = compute_line_distances(get_shaft_lines(project.series_model, tree.frame), np.vstack(lines))
    boundaries = np.cumsum([len(line) for line in lines])[:-1]
    for line, line_distances_um in zip(lines, np.split(distances_um, boundaries), strict=True):
        for start, stop in find_true_runs(line_distances_um > MAX_SHAFT_DISTANCE_UM):
            if compute_arc_lengths(line[start:stop, 1:3])[-1] >= _MIN_BRANCH_LENGTH_UM:
                yield line[max(start - 1, 0) : stop + 1]


def _schedule_nearby_spines(project: Project, frame: int, lines_px: Sequence[Array]) -> Change:
    """Return the change that tracks again each spine whose parent could be one of the lines (n, 2) in `frame`."""
    series_model = project.series_model
    grid = project.series.grid
    line_points = series_model.get_alignment(frame).warp.apply_inverse(grid.to_grid(np.vstack(lines_px)))
    change = Change()
    for spine, seed in project.state.seeds.items():
        head = series_model.get_alignment(seed.frame).warp.apply_inverse(grid.to_grid(seed.position.yx_px))
        if np.hypot(*(line_points - head).T).min() < MAX_SPINE_DISTANCE + MICRON:
            change |= build_retracking_change(project, spine)
    return change


def _require_spine_objects(project: Project) -> None:
    if not project.object_kind.is_spine:
        raise InputError("These objects have no dendrite. Use a prior of spines.")


def _require_tree(project: Project) -> DendriteTree:
    """Return the project's tree, or raise InputError if it has no branch."""
    _require_spine_objects(project)
    tree = get_tree(project)
    if not tree.branches:
        raise InputError(NO_DENDRITE_MESSAGE if project.state.tree is None else "The tree is empty. Add a branch.")
    return tree


def _format_point(point: Seed) -> str:
    position = point.position
    depth_text = f", z = {position.z_slices:g}" if position.has_depth else ""
    return f"y = {position.y_px:g}, x = {position.x_px:g}{depth_text} in frame {point.frame}"


def _locate_in_tree_frame(project: Project, tree: DendriteTree, point: Seed) -> Array:
    """Return (3,): `point` in µm in the tree's frame. If it has no depth, that of the brightest slice is taken."""
    series = project.series
    position = point.position
    point_um = np.array([[position.z_slices, position.y_px, position.x_px]]) * tree.voxel_size_um
    if not (0 <= point.frame < len(series) and is_inside_image(series, point_um).all()):
        raise InputError(f"The point at {_format_point(point)} is outside the image. Give pixels and slices, from 0.")
    if series.is_stack and not position.has_depth:
        binned = project.series_model.get_frame(point.frame).binned
        point_um[0, 0] = series.z_step * binned.estimate_peak_depth(series.grid.to_grid(position.yx_px), None)
    point_um = transform_points(project.series_model, point_um, point.frame, tree.frame)
    if np.isnan(point_um).any():
        raise InputError(f"Frame {point.frame} matches no other. Give the point in frame {tree.frame}.")
    return np.asarray(point_um[0].clip(0, (np.subtract(series.shape[1:], 1)) * tree.voxel_size_um))


def _measure_click(
    project: Project, tree: DendriteTree, point: Seed, is_candidate: Array | None = None
) -> tuple[int, float]:
    """Return the candidate node nearest to `point`, and its distance in µm. An estimated depth only breaks ties."""
    point_um = _locate_in_tree_frame(project, tree, point)
    depth_weight = DEPTH_WEIGHT if point.position.has_depth else 0.1 * DEPTH_WEIGHT
    return find_nearest_node(tree, point_um, is_candidate, depth_weight)


def _find_clicked_node(project: Project, tree: DendriteTree, point: Seed) -> int:
    """Return the node under `point`, or raise InputError."""
    node, distance_um = _measure_click(project, tree, point)
    if distance_um > _MAX_CLICK_DISTANCE_UM:
        raise InputError(f"The point at {_format_point(point)} is on no branch. Put it on a branch's centre line.")
    return node
