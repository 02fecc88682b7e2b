"""Ranks the possible errors in a series of days by their probability, for the user to review."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from spinetrace.analysis.spines_by_day import SpinesByDay
from spinetrace.analysis.turnover import build_events_table
from spinetrace.core.detection.head_detection import MIN_HEAD_LOGIT
from spinetrace.core.detection.point_set_registration import AXIS_WEIGHTS
from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array
from spinetrace.project.aligned_days import AlignedDays
from spinetrace.project.project import Project


@dataclass(frozen=True)
class Parameters:
    """The thresholds and scales of the review queue."""

    confusion_sigma_um: float = 0.8  # σ of the distance at which two heads may be confused
    clear_protrusion_um: float = 1.5  # the protrusion feature saturates here
    max_match_distance_um: float = 0.6  # a detector peak within this distance of a known spine is that spine
    max_segment_distance_um: float = 3.0  # from a head to the centre line of a dendritic segment
    min_peak_logit: float = -1.5  # weaker detector peaks are not reviewed


PARAMETERS = Parameters()
# The intercept and weights of a logistic regression, fitted to simulated stacks. On real ones it only ranks the items.
_ERROR_MODEL_COEFFICIENTS = {
    "missed": (-2.94, 0.85, 0.46, 0.38, 1.29),
    "link": (-8.65, 2.34, 2.85, 1.73),
}


class ReviewItem(NamedTuple):
    """A possible error: in one spine on one or two days, or at a site where a spine may have been missed.

    Attributes
    ----------
    spine : int or None
        The spine's number. None for a missed spine.
    frames : tuple of int
        The one or two frames concerned.
    text : str
        The question for the user.
    error_probability : float
        The probability that the table of spines by day is wrong here.
    candidate_seed : Seed or None
        The position of the spine that may have been missed.
    """

    spine: int | None
    frames: tuple[int, ...]
    text: str
    error_probability: float
    candidate_seed: Seed | None = None


class DetectorPeak(NamedTuple):
    """A local maximum of the detector's output in one frame.

    Attributes
    ----------
    seed : Seed
        Its frame and position.
    site_index : int
        The row of its site in `SiteDetections`.
    features : tuple of float
        Its spine logit, and the site's highest head logit in the adjacent keyframes. Both are halved and capped at 1.
    """

    seed: Seed
    site_index: int
    features: tuple[float, ...]


def find_detector_peaks(project: Project) -> list[DetectorPeak]:
    """Return the detector's peaks in all keyframes. This is safe to call from any thread.

    Parameters
    ----------
    project : Project
        If none of its seeds were detected there are no peaks, since the user has chosen the spines.
    """
    if not any(seed.is_proposed for seed in list(project.state.seeds.values())):
        return []
    detections = project.get_site_detections()
    series = project.series
    head_logits = np.nan_to_num(detections.evidence.head_logits, nan=MIN_HEAD_LOGIT)
    padded_logits = np.pad(head_logits, ((0, 0), (1, 1)), constant_values=MIN_HEAD_LOGIT)
    site_indices, keyframe_indices = np.nonzero(head_logits > PARAMETERS.min_peak_logit)
    adjacent_logits = np.maximum(
        padded_logits[site_indices, keyframe_indices], padded_logits[site_indices, keyframe_indices + 2]
    )
    positions_um = detections.evidence.positions_um[site_indices, keyframe_indices]
    positions_px = series.grid.to_pixels(positions_um[:, 1:] / GRID_PITCH_UM)
    positions_px = positions_px.clip(0, np.subtract(series.plane_shape, 1)).round(2)
    z_slices = (positions_um[:, 0] / series.z_step).clip(0, series.slice_count - 1).round(2)
    spine_logits = detections.evidence.spine_logits[site_indices, keyframe_indices]
    features = np.column_stack([spine_logits, adjacent_logits]).clip(max=2) / 2
    columns = detections.keyframes[keyframe_indices], positions_px, z_slices, site_indices, features
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [
        DetectorPeak(Seed(frame, series.make_position(y, x, z), is_proposed=True), site_index, tuple(peak_features))
        for frame, (y, x), z, site_index, peak_features in rows
    ]


def build_review_queue(table: SpinesByDay, aligned: AlignedDays, peaks: Sequence[DetectorPeak]) -> list[ReviewItem]:
    """Return the review items, in order of decreasing error probability.

    Uncounted spines, and days whose state the user has fixed, give no items.

    Parameters
    ----------
    table : SpinesByDay
        The states and positions to check.
    aligned : AlignedDays
        Maps each frame to the common template.
    peaks : sequence of DetectorPeak
        The candidates for missed spines, from `find_detector_peaks`.
    """
    items = [*_generate_spine_items(table), *_list_missed_items(table, aligned, peaks)]
    return sorted(items, key=lambda item: -item.error_probability)


def _generate_spine_items(table: SpinesByDay) -> Iterator[ReviewItem]:
    """Yield an item for each unobservable day of a spine, and for each pair of its consecutive observations."""
    states = table.states
    positions_um = np.nan_to_num(table.positions_um * AXIS_WEIGHTS)
    is_present = states == "present"
    presence = np.nan_to_num(table.get_column("presence").astype(float), nan=0.5)
    event_probabilities = build_events_table(table.measurements).set_index(["spine", "frame"]).probability.to_dict()
    log_volumes = np.log(np.fmax(table.get_column("volume").astype(float), 1e-3))
    protrusions = np.nan_to_num(table.get_column("protrusion").astype(float)).clip(max=PARAMETERS.clear_protrusion_um)
    neighbour_distances_um, neighbour_rows = _find_nearest_neighbours(positions_um, is_present)
    proximities = np.exp(-0.5 * (neighbour_distances_um / PARAMETERS.confusion_sigma_um) ** 2)
    for row, spine in enumerate(table.spines):
        if table.uncounted_reasons[row]:
            continue
        for frame in np.flatnonzero((states[row] == "unobservable") & ~table.is_fixed[row]).tolist():
            probability = float(min(presence[row, frame], 1 - presence[row, frame]))
            yield ReviewItem(spine, (frame,), f"Can spine {spine} be seen on this day?", probability)
        observed_frames = np.flatnonzero(is_present[row] | (states[row] == "absent")).tolist()
        for pair in pairwise(observed_frames):
            if table.is_fixed[row, pair].all() or not is_present[row, pair].any():
                continue
            present_frame, other_frame = pair if is_present[row, pair[0]] else pair[::-1]
            if is_present[row, other_frame]:
                shift_um = float(np.linalg.norm(positions_um[row, present_frame] - positions_um[row, other_frame]))
                log_volume_change = abs(log_volumes[row, present_frame] - log_volumes[row, other_frame])
                features = min(shift_um, 1.5), min(log_volume_change, 1.5), protrusions[row, pair].max()
                probability = _predict_error("link", features)
                yield ReviewItem(spine, pair, f"Is spine {spine} the same spine on both days?", probability)
                continue
            neighbour_row = neighbour_rows[row, other_frame]
            proximity = proximities[row, other_frame]
            is_swap = proximity > 0.05 and not is_present[neighbour_row, present_frame]
            text = f"Is spine {spine} {'lost' if present_frame < other_frame else 'new'}"
            text += f", or the same as spine {table.spines[neighbour_row]}?" if is_swap else "?"
            # An event that only follows from the user's marking the spine absent is as likely wrong as right.
            probability = 0.5 if table.is_fixed[row, other_frame] else 1 - event_probabilities[spine, pair[1]]
            yield ReviewItem(spine, pair, text, probability)


def _predict_error(kind: str, features: Sequence[float]) -> float:
    """Return the error probability of a link or a possibly missed spine."""
    intercept, *weights = _ERROR_MODEL_COEFFICIENTS[kind]
    return float(expit(intercept + np.dot(weights, features)))


def _find_nearest_neighbours(positions: Array, is_present: Array) -> tuple[Array, Array]:
    """Return the distance to the nearest other present spine, and that spine's row, both as (spines, frames)."""
    neighbour_distances = np.full(is_present.shape, np.inf)
    neighbour_rows = np.zeros(is_present.shape, int)
    for frame, is_in_frame in enumerate(is_present.T):
        distances, tree_indices = KDTree(positions[is_in_frame, frame]).query(positions[:, frame], 2)
        # A present spine is its own nearest point, so it takes the second.
        selection = np.arange(len(positions)), is_in_frame.astype(int)
        tree_rows = np.append(np.flatnonzero(is_in_frame), 0)  # the last entry stands for "no neighbour"
        neighbour_distances[:, frame] = distances[selection]
        neighbour_rows[:, frame] = tree_rows[tree_indices[selection]]
    return neighbour_distances, neighbour_rows


def _list_missed_items(table: SpinesByDay, aligned: AlignedDays, peaks: Sequence[DetectorPeak]) -> list[ReviewItem]:
    """Return an item for the most probable unexplained peak of each site that the user has not rejected."""
    result = table.result
    state = result.state
    max_distance_um = PARAMETERS.max_match_distance_um
    scale = np.multiply([result.series.z_step, GRID_PITCH_UM, GRID_PITCH_UM], AXIS_WEIGHTS)
    segment_lines = [segment.centre_line_grid for segment in result.stretches.values()]
    segment_tree = KDTree(np.vstack([np.empty((0, 2)), *segment_lines]))
    shaft_tree = KDTree(aligned.centre_line_points)
    rejected_sites = set[int]()
    items_by_site = defaultdict[int, list[ReviewItem]](list)
    for frame in range(len(result.series)):
        frame_peaks = [peak for peak in peaks if peak.seed.frame == frame]
        peaks_grid, seeds_grid, rejected_grid = (
            aligned.map_to_template(frame, [seed for seed in seeds if seed.frame == frame])
            for seeds in ([peak.seed for peak in frame_peaks], state.seeds.values(), state.rejected_seeds.values())
        )
        spines_grid = np.vstack([table.positions_grid[table.states[:, frame] == "present", frame], seeds_grid])
        fixed_grid = table.positions_grid[table.is_fixed[:, frame], frame]
        spine_distances_um, fixed_distances_um, rejected_distances_um = (
            KDTree(points * scale).query(peaks_grid * scale)[0] for points in (spines_grid, fixed_grid, rejected_grid)
        )
        rejected_indices = np.flatnonzero(rejected_distances_um < max_distance_um / 2)
        rejected_sites |= {frame_peaks[index].site_index for index in rejected_indices}
        is_candidate = (spine_distances_um > max_distance_um) & (fixed_distances_um > max_distance_um / 2)
        if result.stretches:
            segment_distances_um = segment_tree.query(peaks_grid[:, 1:])[0] * GRID_PITCH_UM
            is_candidate &= segment_distances_um < PARAMETERS.max_segment_distance_um
        shaft_distances_um = shaft_tree.query(peaks_grid[:, 1:])[0] * GRID_PITCH_UM
        shaft_distances_um = np.minimum(shaft_distances_um, PARAMETERS.clear_protrusion_um)
        for index in np.flatnonzero(is_candidate).tolist():
            peak = frame_peaks[index]
            proximity = math.exp(-0.5 * (spine_distances_um[index] / PARAMETERS.confusion_sigma_um) ** 2)
            features = (*peak.features, proximity, shaft_distances_um[index])
            item = ReviewItem(None, (frame,), "Was a spine missed here?", _predict_error("missed", features), peak.seed)
            items_by_site[peak.site_index].append(item)
    return [
        max(items, key=lambda item: item.error_probability)
        for site_index, items in items_by_site.items()
        if site_index not in rejected_sites
    ]
