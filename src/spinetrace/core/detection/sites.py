"""Links the heads detected in several keyframes into sites: the locations that hold a spine at some time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree
from scipy.special import expit

from spinetrace.core.detection.head_detection import HeadDetections
from spinetrace.core.detection.point_set_registration import (
    AXIS_WEIGHTS,
    find_consensus_displacements,
    find_near_pairs,
    interpolate_displacements,
)
from spinetrace.core.numerics.compiled import Array


@dataclass(frozen=True)
class Parameters:
    """The parameters of the model of head motion between keyframes."""

    position_sigma_um: float = 0.2  # of a typical head around its mean position
    stubby_sigma_um: float = 0.11  # the same for a head on the shaft
    rotation_sigma: float = 0.12  # radians: of a spine's rotation around the shaft, which adds to that
    min_z_sigma_um: float = 0.3  # breathing and a long focus increase the axial σ, so it is estimated
    faint_sigma_um: float = 0.28  # added in quadrature for the faintest heads
    max_displacement_um: tuple[float, ...] = (5.0, 1.4, 1.4)  # of a head between keyframes
    match_logit: float = 4.2  # that a certain peak exactly on a certain site belongs to that site
    log_probability_weight: float = 1.0  # in that logit, of the log probabilities of the peak and the site
    degrees_of_freedom: float = 4.0  # of Student's t distribution, as a few heads move far
    decay_keyframes: float = 3.0  # over which the weight of a head's position decays by 1/e
    cooccurrence_penalty: float = 4.0  # logit against merging two sites, per keyframe with a peak at both
    sweep_count: int = 2


PARAMETERS = Parameters()


@dataclass(frozen=True)
class Sites:
    """The assignment of detected heads to sites.

    Attributes
    ----------
    positions_um : ndarray, shape (sites, keyframes, 3)
        The z, y and x in template coordinates: of the peak, or the predicted position if there is none.
    peak_indices : ndarray of int, shape (sites, keyframes)
        The index into the keyframe's heads, or -1.
    """

    positions_um: Array
    peak_indices: Array

    def split_at_keyframes(self, is_start: Array) -> Sites:
        """Split the sites in time. Resulting sites without a peak are dropped.

        Parameters
        ----------
        is_start : ndarray of bool, shape (sites, keyframes)
            True where the peaks from that keyframe on form a new site.
        """
        generations = is_start.cumsum(1)
        rows, generation = np.nonzero(np.arange(generations.max(initial=0) + 1) <= generations[:, -1:])
        peak_indices = np.where(generations[rows] == generation[:, None], self.peak_indices[rows], -1)
        has_peak = (peak_indices >= 0).any(1)
        return Sites(self.positions_um[rows[has_peak]], peak_indices[has_peak])


def link_detections(detections: Sequence[HeadDetections]) -> Sites:
    """Link the heads of all keyframes into sites.

    Each keyframe in turn is matched to the sites that the other keyframes define, so a later sweep can correct an
    early mismatch. Matching alternates with estimating the keyframe's deformation, as in iterative closest point.

    Parameters
    ----------
    detections : sequence of HeadDetections
        One for each keyframe, with positions in template coordinates.

    Returns
    -------
    Sites
        Each has a peak in at least one keyframe.
    """
    keyframe_count = len(detections)
    positions = np.zeros((0, keyframe_count, 3))
    deformations = np.zeros((0, keyframe_count, 3))
    peaks = np.zeros((0, keyframe_count), int)
    probabilities = np.zeros((0, keyframe_count))
    sigmas = np.full((keyframe_count, 3), PARAMETERS.stubby_sigma_um)
    sweep_count = PARAMETERS.sweep_count if keyframe_count > 1 else 1
    for keyframe in [*range(keyframe_count)] * sweep_count:
        heads = detections[keyframe].positions_um
        head_weights = expit(detections[keyframe].head_logits)
        rotation_sigmas = PARAMETERS.rotation_sigma * detections[keyframe].shaft_distances_um

        # Remove this keyframe's peaks, and predict the sites from the other keyframes.
        peaks[:, keyframe] = -1
        probabilities[:, keyframe] = 0
        has_peak = probabilities.any(1)
        positions, deformations, peaks, probabilities = (
            array[has_peak] for array in (positions, deformations, peaks, probabilities)
        )
        expected = _predict_positions(positions - deformations, probabilities, keyframe)
        site_weights = probabilities.max(1)

        rows, displacements, confidences = find_consensus_displacements(expected, site_weights, heads, head_weights)
        for _ in range(3):
            deformations[:, keyframe] = interpolate_displacements(
                expected[rows], displacements, confidences, PARAMETERS.position_sigma_um, expected
            )
            deformed = expected + deformations[:, keyframe]
            sigmas[keyframe, 0] = _estimate_z_sigma(deformed[site_weights > 0.6], heads[head_weights > 0.6])
            head_sigmas = np.hypot(sigmas[keyframe], rotation_sigmas[:, None])
            matched_sites, matched_heads = match_positions(deformed, site_weights, heads, head_weights, head_sigmas)
            residuals = deformed[matched_sites] - heads[matched_heads]
            squares = ((residuals / np.maximum(sigmas[keyframe], PARAMETERS.position_sigma_um)) ** 2).sum(1)
            pair_weights = site_weights[matched_sites] * head_weights[matched_heads]
            confidences = pair_weights**2 / (1 + squares / PARAMETERS.degrees_of_freedom)
            is_inlier = confidences > 0.02
            rows = matched_sites[is_inlier]
            displacements = (heads[matched_heads] - expected[matched_sites])[is_inlier]
            confidences = confidences[is_inlier]

        # Each unmatched head starts a site, with the deformations of the nearest existing site.
        new_heads = np.setdiff1d(np.arange(len(heads)), matched_heads)
        new_count = len(new_heads)
        nearest_sites = KDTree(expected + deformations[:, keyframe]).query(heads[new_heads])[1]
        new_deformations = (
            deformations[nearest_sites] if len(deformations) else np.zeros((new_count, keyframe_count, 3))
        )
        deformations = np.concatenate([deformations, new_deformations])
        positions = np.pad(positions, ((0, new_count), (0, 0), (0, 0)))
        probabilities = np.pad(probabilities, ((0, new_count), (0, 0)))
        peaks = np.pad(peaks, ((0, new_count), (0, 0)), constant_values=-1)
        site_indices = np.r_[matched_sites, len(expected) + np.arange(new_count)]
        head_indices = np.r_[matched_heads, new_heads]
        positions[site_indices, keyframe] = heads[head_indices]
        peaks[site_indices, keyframe] = head_indices
        probabilities[site_indices, keyframe] = head_weights[head_indices]
        if keyframe < keyframe_count - 1:
            continue

        # Merge duplicate sites at the end of each sweep. A peak index of -1 selects the appended distance of 0.
        shaft_distances = np.column_stack(
            [np.r_[entry.shaft_distances_um, 0][indices] for entry, indices in zip(detections, peaks.T, strict=True)]
        )
        site_sigmas = np.hypot(sigmas.mean(0), PARAMETERS.rotation_sigma * shaft_distances.max(1)[:, None])
        for target, duplicate in _find_duplicate_sites(positions - deformations, probabilities, site_sigmas):
            is_better = probabilities[duplicate] > probabilities[target]
            for array in positions, peaks, probabilities:
                array[target, is_better] = array[duplicate, is_better]
            probabilities[duplicate] = 0

    has_peak = probabilities.any(1)
    positions, deformations, peaks, probabilities = (
        array[has_peak] for array in (positions, deformations, peaks, probabilities)
    )
    for keyframe, is_undetected in enumerate(peaks.T < 0):
        predicted = _predict_positions(positions - deformations, probabilities, keyframe) + deformations[:, keyframe]
        positions[is_undetected, keyframe] = predicted[is_undetected]
    return Sites(positions, peaks)


def match_positions(
    first: Array, first_weights: Array, second: Array, second_weights: Array, sigmas_um: Array
) -> tuple[Array, Array]:
    """Find the most probable one-to-one pairs, by maximum-weight bipartite matching. Points may stay unmatched.

    Parameters
    ----------
    first, second : ndarray, shapes (n, 3) and (m, 3)
        Positions in µm.
    first_weights, second_weights : ndarray, shapes (n,) and (m,)
        The probability that each position is a head.
    sigmas_um : ndarray, shape (3,) or (m, 3)
        The σ of the displacement along each axis.

    Returns
    -------
    first_indices, second_indices : ndarray of int, shape (pairs,)
    """
    rows, columns, logits = _score_pairs(first, first_weights, second, second_weights, sigmas_um)
    graph = sparse.coo_array((1 + logits, (rows, columns)), (len(first), len(second)))
    dummy_columns = sparse.eye_array(len(first))  # a row that takes its dummy column is unmatched
    rows, columns = min_weight_full_bipartite_matching(sparse.hstack([graph, dummy_columns], "csr"), maximize=True)
    is_matched = columns < len(second)
    return rows[is_matched], columns[is_matched]


def _score_pairs(
    first: Array, first_weights: Array, second: Array, second_weights: Array, sigmas_um: Array
) -> tuple[Array, Array, Array]:
    """Return the indices and logits of the pairs that are probably one spine. Displacements follow Student's t."""
    max_displacement = PARAMETERS.max_displacement_um
    degrees = PARAMETERS.degrees_of_freedom
    rows, columns, _ = find_near_pairs(first / max_displacement, second / max_displacement, 1)
    weights = first_weights[rows] * second_weights[columns]
    variances = (
        np.broadcast_to(sigmas_um, second.shape)[columns] ** 2
        + (1 - weights[:, None]) * (PARAMETERS.faint_sigma_um / AXIS_WEIGHTS) ** 2
    )
    squares = (first[rows] - second[columns]) ** 2 / variances / degrees
    lateral_penalties = (degrees + 2) / 2 * np.log1p(squares[:, 1:].sum(1))
    axial_penalties = (degrees + 1) / 2 * np.log1p(squares[:, 0])
    logits = PARAMETERS.match_logit + PARAMETERS.log_probability_weight * np.log(weights)
    logits -= lateral_penalties + axial_penalties
    is_probable = logits > 0
    return rows[is_probable], columns[is_probable], logits[is_probable]


def _estimate_z_sigma(first: Array, second: Array) -> float:
    """Estimate the axial σ in µm from the pairs of heads that coincide laterally."""
    rows, columns, _ = find_near_pairs(first[:, 1:], second[:, 1:], 2 * PARAMETERS.position_sigma_um)
    z_distances = np.abs(first[rows, 0] - second[columns, 0])
    return max(PARAMETERS.min_z_sigma_um, float(np.quantile(np.r_[z_distances, 0, 0, 0], 0.68)))


def _find_duplicate_sites(positions: Array, probabilities: Array, sigmas_um: Array) -> Iterator[tuple[int, int]]:
    """Yield disjoint pairs of sites that are one spine. Matching cannot merge them: each peak stays with its site."""
    centroids = np.einsum("sl,slk->sk", probabilities, positions) / probabilities.sum(1, keepdims=True)
    weights = probabilities.max(1)
    first, second, logits = _score_pairs(centroids, weights, centroids, weights, sigmas_um)
    logits -= PARAMETERS.cooccurrence_penalty * np.minimum(probabilities[first], probabilities[second]).sum(1)
    merged_sites = set[int]()
    for index in np.argsort(-logits)[: np.count_nonzero(logits > 0)]:
        pair = (int(first[index]), int(second[index]))
        if pair[0] < pair[1] and merged_sites.isdisjoint(pair):
            merged_sites.update(pair)
            yield pair


def _predict_positions(positions: Array, probabilities: Array, keyframe: int) -> Array:
    """Return the mean position of each site, (sites, 3), weighted by probability and by proximity to `keyframe`."""
    lags = np.abs(np.arange(probabilities.shape[1]) - keyframe)
    weights = probabilities * np.exp(-lags / PARAMETERS.decay_keyframes)
    return np.asarray(np.einsum("sl,slk->sk", weights, positions) / weights.sum(1, keepdims=True))
