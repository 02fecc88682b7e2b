"""The dendritic segment on which spines are counted: the path along the shafts between two endpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise, permutations
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from spinetrace.core.dendrite.tree import compute_arc_lengths
from spinetrace.core.errors import InputError
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.frames.template import Template
from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array

SegmentEndpoints = tuple[Seed, ...]
"""The two endpoints and any waypoints between them, in any order."""


@dataclass(frozen=True)
class Parameters:
    """The tolerances for tracing a segment."""

    max_click_distance_um: float = 2.0  # to a centre line: the radius of a thick shaft, plus the error of a click
    max_gap_um: float = 3.0  # that a path may bridge at the end of a line: to its parent, or past a crossing
    depth_weight: float = 0.4  # of axial distances: the ratio of the lateral to the axial width of the PSF
    min_length_um: float = 2.0
    max_overlap_um: float = 1.0  # between two segments, where they meet


PARAMETERS = Parameters()
_segment_cache: WeakKeyDictionary[SeriesModel, dict[SegmentEndpoints, DendriticSegment]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class DendriticSegment:
    """A path along the centre lines of a template's shafts.

    Attributes
    ----------
    template : Template
        Holds the shafts.
    point_indices : ndarray of int, shape (n,)
        The path from its first endpoint, as indices into the concatenated points of all shafts.
    positions_um : ndarray, shape (n,)
        The 3D arc length at each point.
    frame : int
        The frame in which the depths were measured.
    z_slices : ndarray, shape (n,)
        The depth of each point in that frame.
    """

    template: Template
    point_indices: Array
    positions_um: Array
    frame: int
    z_slices: Array

    @property
    def length(self) -> float:
        """The 3D path length in µm."""
        return float(self.positions_um[-1])

    @property
    def centre_line_grid(self) -> Array:
        """The y and x of the path on the template's grid, shape (n, 2)."""
        return np.asarray(np.vstack([tube.line for tube in self.template.shafts.tubes])[self.point_indices])

    def get_positions_um(self, points: Array) -> Array:
        """Return the arc length at each shaft point, or NaN for a point that is not on this segment.

        Parameters
        ----------
        points : ndarray of int, shape (m,)
            Indices into the concatenated points of all shafts.
        """
        positions_by_point = dict(zip(self.point_indices.tolist(), self.positions_um.tolist(), strict=True))
        return np.array([positions_by_point.get(point, np.nan) for point in points.tolist()])

    def subtract_overlap(self, other: DendriticSegment) -> DendriticSegment:
        """Return this segment, with zero length for the steps that are also on `other`."""
        is_shared = np.isin(self.point_indices, other.point_indices)
        steps = np.diff(self.positions_um) * ~(is_shared[1:] & is_shared[:-1])
        return replace(self, positions_um=np.r_[0, steps.cumsum()]) if is_shared.any() else self


def trace_dendritic_segments(
    series_model: SeriesModel, endpoints_by_dendrite: Mapping[int, SegmentEndpoints]
) -> dict[int, DendriticSegment]:
    """Trace the shortest path through each dendrite's points (Dijkstra's algorithm). Paths are cached.

    Parameters
    ----------
    series_model : SeriesModel
        The registered series.
    endpoints_by_dendrite : mapping of int to SegmentEndpoints
        By dendrite number.

    Returns
    -------
    dict of int to DendriticSegment
        By dendrite number. Where two overlap slightly, the length counts towards the lower number.

    Raises
    ------
    InputError
        If a point is on no shaft, no path joins the points, or segments are too short or overlap.
    """
    cache = _segment_cache.setdefault(series_model, {})
    for dendrite, endpoints in endpoints_by_dendrite.items():
        if endpoints not in cache:
            cache[endpoints] = _trace_segment(series_model, dendrite, endpoints)
    segments = {dendrite: cache[endpoints] for dendrite, endpoints in sorted(endpoints_by_dendrite.items())}
    for first, second in combinations(segments, 2):
        trimmed = segments[second].subtract_overlap(segments[first])
        if segments[second].length - trimmed.length > PARAMETERS.max_overlap_um:
            raise InputError(f"The stretches of dendrites {first} and {second} overlap. Move an end, or remove one.")
        segments[second] = trimmed
    return segments


def _trace_segment(series_model: SeriesModel, dendrite: int, endpoints: SegmentEndpoints) -> DendriticSegment:
    """Trace one segment. `dendrite` is used in error messages only."""
    registered_frames = {frame: series_model.get_frame(frame) for frame in {endpoint.frame for endpoint in endpoints}}
    registered_frame = registered_frames[endpoints[0].frame]
    template = registered_frame.alignment.template
    waypoints = [_find_nearest_point(registered_frames[endpoint.frame], dendrite, endpoint) for endpoint in endpoints]
    for frame in (0, *registered_frames):
        if series_model.get_alignment(frame).template not in series_model.templates[:1]:
            raise InputError(f"No stretch can be followed from frame {frame}, which matches no other. Give landmarks.")
    centre_lines = _compute_centre_lines(registered_frame)
    path = _find_path(_build_graph(centre_lines), waypoints, dendrite)
    points = np.vstack(centre_lines)[path]
    arc_lengths_um = compute_arc_lengths(points)
    if arc_lengths_um[-1] < PARAMETERS.min_length_um:
        raise InputError(
            f"The stretch of dendrite {dendrite} is {arc_lengths_um[-1]:.1f} µm long, under the minimum of "
            f"{PARAMETERS.min_length_um:g} µm. Give its two ends, in pixels."
        )
    return DendriticSegment(
        template, np.array(path), arc_lengths_um, registered_frame.index, points[:, 0] / registered_frame.z_step
    )


def _find_path(graph: sparse.csr_array, waypoints: list[int], dendrite: int) -> list[int]:
    """Return a path through `waypoints` with no repeated point, from the end nearer the first waypoint."""
    distances, predecessors = dijkstra(graph, directed=False, indices=waypoints, return_predecessors=True)
    distances = distances[:, waypoints]
    if np.isinf(distances).any():
        raise InputError(
            f"The ends of dendrite {dendrite}'s stretch are on dendrites that do not join. Put both on one "
            "dendrite, or draw its shaft if that was found in pieces."
        )
    ends = np.unravel_index(distances.argmax(), distances.shape)
    start = min(ends, key=lambda end: distances[0, end])
    # The given order decides the route around a loop. If it doubles back, the waypoints are sorted along the shafts.
    for order in (np.arange(len(waypoints)), distances[start].argsort(kind="stable")):
        path = {waypoints[order[0]]: 0.0}  # the length up to each point, in the order of the path
        for index in order[1:]:
            while next(reversed(path)) != waypoints[index]:
                point = next(reversed(path))
                next_point = int(predecessors[index, point])
                if next_point in path:
                    del path[point]
                else:
                    path[next_point] = path[point] + max(graph[point, next_point], graph[next_point, point])
        if distances[order[:-1], order[1:]].sum() - max(path.values()) <= 2 * PARAMETERS.max_overlap_um:
            return list(path)
    raise InputError(
        f"The {len(waypoints)} points of dendrite {dendrite}'s stretch are on different branches, so no path joins "
        "them without doubling back. Give each branch a dendrite number of its own."
    )


def _compute_centre_lines(registered_frame: RegisteredFrame) -> list[Array]:
    """Return the (n, 3) z, y and x in µm along each shaft."""
    pairs = zip(registered_frame.full_decomposition.shafts.tubes, registered_frame.shaft_depths, strict=False)
    return [np.column_stack([depths * registered_frame.z_step, tube.line * GRID_PITCH_UM]) for tube, depths in pairs]


def _find_nearest_point(registered_frame: RegisteredFrame, dendrite: int, endpoint: Seed) -> int:
    """Return the index of the point nearest to `endpoint`, among the concatenated points of all shafts."""
    points = np.vstack([np.empty((0, 3)), *_compute_centre_lines(registered_frame)])
    endpoint_um = GRID_PITCH_UM * registered_frame.binned.series.grid.to_grid(endpoint.position.yx_px)
    distances_um = np.hypot(*(points[:, 1:] - endpoint_um).T)
    if not (distances_um < PARAMETERS.max_click_distance_um).any():
        raise InputError(
            f"The stretch of dendrite {dendrite} has an end on no dendrite, at y = {endpoint.position.y_px:g}, "
            f"x = {endpoint.position.x_px:g} in frame {endpoint.frame}. Put it on the shaft, "
            "or draw the shaft if it was not found."
        )
    z_distances = (
        PARAMETERS.depth_weight * (points[:, 0] - endpoint.position.z_slices * registered_frame.z_step)
        if endpoint.position.has_depth
        else 0.0
    )
    # Depth only selects among crossing dendrites. It must not move the endpoint along a sloping one.
    tubes = registered_frame.full_decomposition.shafts.tubes
    tube_indices = np.repeat(np.arange(len(tubes)), [len(tube.line) for tube in tubes])
    tube_index = tube_indices[
        np.where(distances_um < PARAMETERS.max_click_distance_um, np.hypot(distances_um, z_distances), np.inf).argmin()
    ]
    return int(np.where(tube_indices == tube_index, distances_um, np.inf).argmin())


def _build_graph(centre_lines: Sequence[Array]) -> sparse.csr_array:
    """Return the edge lengths between consecutive points, and from each line's ends to nearby lines."""
    starts = np.cumsum([0, *map(len, centre_lines)])
    points = np.vstack(centre_lines) * [PARAMETERS.depth_weight, 1, 1]
    edges = {(k, k + 1) for first, last in pairwise(starts.tolist()) for k in range(first, last - 1)}
    for line, other_line in permutations(range(len(centre_lines)), 2):
        for end in (starts[line], starts[line + 1] - 1):
            distances_um = np.linalg.norm(points[starts[other_line] : starts[other_line + 1]] - points[end], axis=1)
            if distances_um.min() < PARAMETERS.max_gap_um:
                edges.add((int(end), int(starts[other_line] + distances_um.argmin())))
    first, second = np.transpose(sorted(edges))
    lengths = np.linalg.norm(points[first] - points[second], axis=1) + 1e-6
    return sparse.csr_array((lengths, (first, second)), (len(points), len(points)))
