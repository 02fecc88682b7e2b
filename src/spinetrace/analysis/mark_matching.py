"""Finds the region that two scorers have both scored, and matches their marks one to one."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from spinetrace.analysis.scoring import OUTSIDE_SPINE, UNSCORED, Scoring, convert_to_points
from spinetrace.core.numerics.compiled import Array

_DEPTH_TOLERANCE_RATIO = 3.5  # axial over lateral tolerance: the elongation of a two-photon point spread function
_MAX_CANDIDATE_COUNT = 8  # the nearest marks of the other scorer that a mark can match
_MAX_SEARCH_RADIUS_UM = 1e6  # exceeds any field of view
_COMPONENTS_PER_BATCH = 500
_CONTROL_SHIFT_RATIO = 3.0  # of the shift that estimates chance coincidences, over the tolerance
_CONTROL_DIRECTION_COUNT = 12


@dataclass(frozen=True, eq=False)
class MatchCriteria:
    """The calibration, and the distances that decide what is compared.

    Attributes
    ----------
    pixel_sizes_um : ndarray, (2,)
        The height and the width of a pixel.
    z_step_um : float or None
        If None, depths are ignored.
    tolerance_um : float
        The maximum lateral distance between two marks of one spine.
    margin_um : float
        The radius of the scored region about each mark. It may be infinite.
    """

    pixel_sizes_um: Array
    z_step_um: float | None
    tolerance_um: float
    margin_um: float


def restrict_to_scored_region(
    scoring: Scoring, states: pd.DataFrame, other: Scoring, other_states: pd.DataFrame, criteria: MatchCriteria
) -> pd.DataFrame:
    """Return the states of one scorer's spines where the other scorer has scored too.

    A spine is in the other's region if, in most of its frames, the other's nearest mark is within the margin and is
    not `OUTSIDE_SPINE`. It is `UNSCORED` in the frames in which that neighbour is.

    Parameters
    ----------
    scoring, other : Scoring
        Of the same frames.
    states, other_states : DataFrame
        From their `build_state_table`.
    criteria : MatchCriteria
        Gives the margin, which is not applied if `other` covers the whole field.

    Returns
    -------
    DataFrame
        A subset of the rows of `states`.
    """
    marks = scoring.present_marks[scoring.present_marks.spine != OUTSIDE_SPINE]
    other_points_um = convert_to_points(other.present_marks, criteria.pixel_sizes_um, _MAX_SEARCH_RADIUS_UM)
    distances_um, indices = KDTree(other_points_um).query(
        convert_to_points(marks, criteria.pixel_sizes_um, _MAX_SEARCH_RADIUS_UM)
    )
    marks = marks.assign(distance=distances_um, neighbour=other.present_marks.spine.to_numpy()[indices])
    is_beside_scored_spine = marks.neighbour != OUTSIDE_SPINE
    margin_um = np.inf if other.is_whole_field else criteria.margin_um
    is_inside = is_beside_scored_spine & (marks.distance <= margin_um)
    if not other.gains_sought:  # it followed only the spines of the first frame
        is_initial = marks.spine.map(states.iloc[:, 0] == "present")
        is_inside &= is_initial | (marks.distance <= criteria.tolerance_um)

    nearest_marks = marks[is_beside_scored_spine].sort_values("distance").drop_duplicates("spine")
    neighbours = nearest_marks.set_index("spine").neighbour.reindex(states.index)
    is_unscored = other_states.reindex(neighbours.to_numpy()).to_numpy() == UNSCORED
    is_voting = ~is_unscored[states.index.searchsorted(marks.spine), states.columns.searchsorted(marks.frame)]
    # If the other scorer has no present spine in a frame, that frame says nothing about the region.
    is_voting &= (marks.distance < _MAX_SEARCH_RADIUS_UM) | np.isinf(margin_um)
    inside_fractions = is_inside[is_voting].groupby(marks.spine).mean().reindex(states.index)
    return states.mask(is_unscored, UNSCORED).iloc[np.flatnonzero(inside_fractions > 0.5)]


def find_candidate_pairs(marks_a: pd.DataFrame, marks_b: pd.DataFrame, criteria: MatchCriteria) -> pd.DataFrame:
    """Return the pairs of marks that are in one frame and within the tolerance.

    Parameters
    ----------
    marks_a, marks_b : DataFrame
        With the columns frame, z, y and x.
    criteria : MatchCriteria
        Depths count only where both marks have one.

    Returns
    -------
    DataFrame
        `index_a` and `index_b` are row positions, `distance` is lateral and in µm, and `cost` is the squared distance
        in units of the tolerances, at most 1.
    """
    tolerance_um = criteria.tolerance_um
    points_a, points_b = (
        convert_to_points(marks, criteria.pixel_sizes_um, tolerance_um) for marks in (marks_a, marks_b)
    )
    distances_um, neighbours = KDTree(points_b).query(points_a, _MAX_CANDIDATE_COUNT, distance_upper_bound=tolerance_um)
    is_near = np.isfinite(distances_um)
    pairs = pd.DataFrame(
        {"index_a": np.nonzero(is_near)[0], "index_b": neighbours[is_near], "distance": distances_um[is_near]}
    )
    depth_offsets_slices = marks_a.z.to_numpy()[pairs.index_a] - marks_b.z.to_numpy()[pairs.index_b]
    depth_offsets_um = np.abs(np.nan_to_num(depth_offsets_slices)) * (criteria.z_step_um or 0)
    depth_ratios = depth_offsets_um / (_DEPTH_TOLERANCE_RATIO * tolerance_um)
    pairs["cost"] = np.minimum((pairs.distance / tolerance_um) ** 2 + depth_ratios**2, 1)
    return pairs.iloc[np.flatnonzero(depth_ratios <= 1)]


def solve_assignment(pairs: pd.DataFrame, weights: pd.Series) -> pd.DataFrame:
    """Return the one-to-one subset of pairs that has the maximum total weight.

    Parameters
    ----------
    pairs : DataFrame
        Distinct pairs of non-negative integers, in `index_a` and `index_b`.
    weights : Series
        The positive weight of each pair.
    """
    if pairs.empty:
        return pairs
    rows = pairs.index_a.to_numpy()
    columns = pairs.index_b.to_numpy() + rows.max() + 1
    _, components = connected_components(sparse.coo_array((weights, (rows, columns)), (columns.max() + 1,) * 2))
    # The solver takes quadratic time, so it gets a few connected components at a time.
    batches = components[rows] // _COMPONENTS_PER_BATCH
    is_selected = np.zeros(len(pairs), bool)
    for indices in pairs.groupby(batches).indices.values():
        batch_rows, batch_columns = (np.unique(nodes[indices], return_inverse=True)[1] for nodes in (rows, columns))
        graph = sparse.csr_array((1.0 + weights.to_numpy()[indices], (batch_rows, batch_columns)))
        # Each row has a dummy column of weight 1, so that a full matching exists.
        padded_graph = sparse.hstack([graph, sparse.eye_array(graph.shape[0])], format="csr")
        _, matched_columns = min_weight_full_bipartite_matching(padded_graph, maximize=True)
        is_selected[indices] = matched_columns[batch_rows] == batch_columns
    return pairs.iloc[np.flatnonzero(is_selected)]


def match_marks(marks_a: pd.DataFrame, marks_b: pd.DataFrame, criteria: MatchCriteria) -> pd.DataFrame:
    """Match two scorers' marks one to one in each frame.

    The cost of a pair is its own squared distance plus the mean of that of the two spines over their common frames.
    The second term separates close neighbours when one scorer marks tips and the other heads. It cannot outweigh the
    first where two marks coincide, so it hides no exchange of identities.

    Parameters
    ----------
    marks_a, marks_b : DataFrame
        The present marks, with the columns spine, frame, z, y and x.
    criteria : MatchCriteria
        Gives the tolerance.

    Returns
    -------
    DataFrame
        The columns frame, spine_a, spine_b and distance (lateral, in µm).
    """
    pairs = find_candidate_pairs(marks_a, marks_b, criteria)
    pairs = pairs.assign(
        frame=marks_a.frame.to_numpy()[pairs.index_a],
        spine_a=marks_a.spine.to_numpy()[pairs.index_a],
        spine_b=marks_b.spine.to_numpy()[pairs.index_b],
    )
    frames_a, frames_b = (marks.groupby("spine").frame.agg(set).to_dict() for marks in (marks_a, marks_b))
    similarities = (1 - pairs.cost).groupby([pairs.spine_a, pairs.spine_b]).sum()
    similarities /= [len(frames_a[spine_a] & frames_b[spine_b]) for spine_a, spine_b in similarities.index]
    mean_similarities = pairs.join(similarities.rename("similarity"), on=["spine_a", "spine_b"]).similarity
    matches = solve_assignment(pairs, 1.1 - pairs.cost + mean_similarities)  # a pair at the tolerance has weight 0.1
    return matches[["frame", "spine_a", "spine_b", "distance"]].sort_values(["frame", "spine_a"], ignore_index=True)


def count_coincidences(marks_a: pd.DataFrame, marks_b: pd.DataFrame, criteria: MatchCriteria) -> tuple[int, float, int]:
    """Count the marks of `marks_a` that have one of `marks_b` within the tolerance.

    Parameters
    ----------
    marks_a, marks_b : DataFrame
        With the columns frame, z, y and x.
    criteria : MatchCriteria
        Gives the tolerance.

    Returns
    -------
    count : int
        As the marks are.
    chance_count : float
        The mean count after shifting `marks_b` by three tolerances, in each of twelve directions.
    max_chance_count : int
        The highest of those counts, which is usually for a shift along the dendrite.
    """
    angles = np.linspace(0, 2 * np.pi, _CONTROL_DIRECTION_COUNT, endpoint=False)
    shifts_um = _CONTROL_SHIFT_RATIO * criteria.tolerance_um * np.column_stack([np.sin(angles), np.cos(angles)])
    counts = [
        find_candidate_pairs(marks_a, marks_b.assign(y=marks_b.y + y, x=marks_b.x + x), criteria).index_a.nunique()
        for y, x in [(0, 0), *shifts_um / criteria.pixel_sizes_um]
    ]
    return counts[0], float(np.mean(counts[1:])), max(counts[1:])
