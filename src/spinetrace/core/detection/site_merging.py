"""Merges sites that are one spine, judged by their offset along the shaft and around it.

Between imaging sessions, a spine's base stays where it is on the shaft, while its head extends, retracts and swings
around the shaft. Matching heads by distance alone then breaks the spine into two sites, which would count as a loss
and a gain. A large head can also produce two peaks, one above the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from spinetrace.core.detection.head_detection import HeadDetections
from spinetrace.core.detection.sites import Sites
from spinetrace.core.numerics.compiled import Array


@dataclass(frozen=True)
class Parameters:
    """The model of the offset between two sites of one spine."""

    longitudinal_sigma_um: float = 0.35  # along the shaft
    radial_sigma_um: float = 0.5  # across the shaft, in the image plane
    z_sigma_um: float = 1.5
    degrees_of_freedom: float = 4.0  # of Student's t distribution
    max_distance_um: float = 1.6  # in the image plane
    merge_logit: float = 2.0  # for two sites at the same position
    cooccurrence_penalty: float = 4.0  # logit, for each keyframe in which both sites have a certain, resolved peak
    resolution_um: float = 0.6  # peaks that are laterally closer may belong to one head
    pass_count: int = 3  # a site takes part in one merge in each pass


PARAMETERS = Parameters()


def merge_sites(sites: Sites, detections: Sequence[HeadDetections]) -> Sites:
    """Merge the most probable pairs of sites first. In each keyframe, the merged site keeps the stronger peak.

    Parameters
    ----------
    sites : Sites
        From `link_detections`.
    detections : sequence of HeadDetections
        The heads that `sites` index, with positions and shaft directions in template coordinates.

    Returns
    -------
    Sites
        The remaining sites.
    """
    positions_um = sites.positions_um.copy()
    peaks = sites.peak_indices.copy()
    probabilities = np.zeros(peaks.shape)
    direction_tensors = np.zeros((len(peaks), 2, 2))
    for keyframe, heads in enumerate(detections):
        has_peak = peaks[:, keyframe] >= 0
        indices = peaks[has_peak, keyframe]
        probabilities[has_peak, keyframe] = expit(heads.spine_logits[indices])
        directions = heads.shaft_directions[indices]
        direction_tensors[has_peak] += directions[:, :, None] * directions[:, None]  # a direction has no sign
    shaft_directions = np.linalg.eigh(direction_tensors).eigenvectors[..., 1]

    for _ in range(PARAMETERS.pass_count):
        targets, duplicates, logits = _score_site_pairs(positions_um, probabilities, shaft_directions)
        merged_sites = set[int]()
        for index in np.argsort(-logits)[: np.count_nonzero(logits > 0)]:
            target, duplicate = targets[index], duplicates[index]
            if merged_sites.isdisjoint((target, duplicate)):
                merged_sites.update((target, duplicate))
                is_stronger = probabilities[duplicate] > probabilities[target]
                for array in positions_um, peaks, probabilities:
                    array[target, is_stronger] = array[duplicate, is_stronger]
                probabilities[duplicate] = 0
    has_peak = probabilities.any(1)
    return Sites(positions_um[has_peak], peaks[has_peak])


def _score_site_pairs(positions_um: Array, probabilities: Array, shaft_directions: Array) -> tuple[Array, Array, Array]:
    """Return the stronger and the weaker site of each nearby pair, and the logit that they are one spine."""
    totals = probabilities.sum(1)
    sites = np.flatnonzero(totals)
    sites = sites[np.argsort(-totals[sites], kind="stable")]  # so that the first of a pair is the stronger
    centroids_um = np.einsum("sk,ska->sa", probabilities[sites], positions_um[sites]) / totals[sites, None]
    first, second = sites[KDTree(centroids_um[:, 1:]).query_pairs(PARAMETERS.max_distance_um, output_type="ndarray").T]

    # Offsets within one keyframe do not depend on its deformation.
    offsets_um = positions_um[first] - positions_um[second]
    weights = probabilities[first] + probabilities[second]
    z_um, y_um, x_um = np.einsum("pk,pka->ap", weights, offsets_um) / weights.sum(1)
    direction_y, direction_x = shaft_directions[first].T
    longitudinal = (y_um * direction_y + x_um * direction_x) / PARAMETERS.longitudinal_sigma_um
    radial = (y_um * direction_x - x_um * direction_y) / PARAMETERS.radial_sigma_um
    degrees = PARAMETERS.degrees_of_freedom
    logits = PARAMETERS.merge_logit - (degrees + 2) / 2 * np.log1p((longitudinal**2 + radial**2) / degrees)
    logits -= (degrees + 1) / 2 * np.log1p((z_um / PARAMETERS.z_sigma_um) ** 2 / degrees)

    distances_um = np.linalg.norm(offsets_um[..., 1:], axis=2)
    resolved_fractions = -np.expm1(-((distances_um / PARAMETERS.resolution_um) ** 4))
    cooccurrences = (probabilities[first] * probabilities[second] * resolved_fractions).sum(1)
    return first, second, logits - PARAMETERS.cooccurrence_penalty * cooccurrences
