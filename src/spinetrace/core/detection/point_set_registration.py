"""Non-rigid registration of two sets of heads. Positions are z, y and x in µm.

Image registration constrains neither the translation along a smooth shaft nor the tilt. The heads constrain both.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from spinetrace.core.numerics.compiled import Array

AXIS_WEIGHTS = np.array([0.4, 1, 1])
"""The weights of z, y and x in distances. Heads are localized less precisely along z."""


@dataclass(frozen=True)
class Parameters:
    """The parameters of displacement voting and of the Gaussian process."""

    residual_sigma_um: float = 1.7  # of the displacement that remains after image registration
    agreement_sigma_um: float = 0.45  # between the displacements of two neighbours
    neighbourhood_sigma_um: float = 7.0  # over which heads vote on each other's displacements
    vote_logit: float = 2.0  # added by each agreeing neighbour
    deformation_sigma_um: float = 0.5  # of the smooth displacement field
    support_radius_um: float = 22.0  # beyond which that field is uncorrelated


PARAMETERS = Parameters()


def find_near_pairs(first: Array, second: Array, radius: float) -> tuple[Array, Array, Array]:
    """Find all pairs of points within a Euclidean distance.

    Parameters
    ----------
    first, second : ndarray, shapes (n, d) and (m, d)
        The two point sets.
    radius : float
        The maximum distance, in the units of the points.

    Returns
    -------
    first_indices, second_indices, distances : ndarray, shape (pairs,)
    """
    pairs = KDTree(first).sparse_distance_matrix(KDTree(second), radius, output_type="ndarray")
    return pairs["i"], pairs["j"], pairs["v"]


def find_consensus_displacements(
    first: Array, first_weights: Array, second: Array, second_weights: Array
) -> tuple[Array, Array, Array]:
    """Find the displacements from `first` to `second` on which most neighbours agree, by local Hough voting.

    Parameters
    ----------
    first, second : ndarray, shapes (n, 3) and (m, 3)
        Positions in µm.
    first_weights, second_weights : ndarray, shapes (n,) and (m,)
        The probability that each position is a head.

    Returns
    -------
    indices : ndarray of int, shape (k,)
        Into `first`. An index may occur more than once.
    displacements_um : ndarray, shape (k, 3)
    confidences : ndarray, shape (k,)
        Between 0 and 1.
    """
    rows, columns, _ = find_near_pairs(first[:, 1:], second[:, 1:], 3 * PARAMETERS.residual_sigma_um)
    weights = first_weights[rows] * second_weights[columns]
    displacements = second[columns] - first[rows]
    is_candidate = weights > 0.2
    rows, weights, displacements = (array[is_candidate] for array in (rows, weights, displacements))

    scaled_positions = first[rows, 1:] / PARAMETERS.neighbourhood_sigma_um
    hough_points = np.hstack([scaled_positions, displacements * AXIS_WEIGHTS / PARAMETERS.agreement_sigma_um])
    candidates, voters, distances = find_near_pairs(hough_points, hough_points, 2.5)
    votes = np.bincount(candidates, weights[voters] * np.exp(-0.5 * distances**2), len(rows))
    # A stack may have any z offset, so only lateral displacements are penalized.
    penalties = 0.5 * (displacements[:, 1:] ** 2).sum(1) / PARAMETERS.residual_sigma_um**2
    scores = PARAMETERS.vote_logit * votes - penalties

    candidates, competitors, _ = find_near_pairs(hough_points[:, :2], hough_points[:, :2], 0.7)
    local_max_scores = scores.copy()
    np.maximum.at(local_max_scores, candidates, scores[competitors])
    confidences = weights * np.exp(scores - local_max_scores) * votes / (votes + 3)
    is_accepted = confidences > 0.05
    return rows[is_accepted], displacements[is_accepted], confidences[is_accepted]


def interpolate_displacements(
    positions_um: Array, displacements_um: Array, confidences: Array, noise_sigma_um: float, query_positions_um: Array
) -> Array:
    """Interpolate a displacement field as the posterior mean of a Gaussian process.

    The kernel (Wendland, 1995) has compact support, so the time is linear in the area of the field.

    Parameters
    ----------
    positions_um, displacements_um : ndarray, shape (n, 3)
        The observations.
    confidences : ndarray, shape (n,)
        The relative precision of each observation. Positive.
    noise_sigma_um : float
        The σ of an observation with a confidence of 1.
    query_positions_um : ndarray, shape (m, 3)
        Where to evaluate the field.

    Returns
    -------
    ndarray, shape (m, 3)
        The displacements in µm. Zero if there are no observations.
    """
    if not len(positions_um):
        return np.zeros_like(query_positions_um)

    def compute_covariance(points: Array) -> sparse.csc_array:
        rows, columns, distances = find_near_pairs(points[:, 1:], positions_um[:, 1:], PARAMETERS.support_radius_um)
        fractions = distances / PARAMETERS.support_radius_um
        values = (1 - fractions) ** 4 * (4 * fractions + 1)
        return sparse.csc_array((values, (rows, columns)), (len(points), len(positions_um)))

    # The lateral mean is shrunk towards zero; the axial mean is not.
    total_confidence = confidences.sum()
    mean = np.average(displacements_um, axis=0, weights=confidences)
    mean = mean * total_confidence / (total_confidence + np.array([0, 1, 1]))
    noise = sparse.diags_array((noise_sigma_um / PARAMETERS.deformation_sigma_um) ** 2 / confidences)
    coefficients = spsolve(compute_covariance(positions_um) + noise, displacements_um - mean)
    return np.asarray(mean + compute_covariance(query_positions_um) @ coefficients)
