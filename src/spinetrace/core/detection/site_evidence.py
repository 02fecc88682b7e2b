"""Collects, for each site and keyframe, what the detector and the image show there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from spinetrace.core.detection.head_detection import MIN_HEAD_LOGIT, HeadDetections
from spinetrace.core.detection.keyframes import KeyframeDetections, warp_positions
from spinetrace.core.detection.point_set_registration import find_near_pairs
from spinetrace.core.detection.sites import Sites
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array


@dataclass(frozen=True)
class Parameters:
    """How the evidence of a peak and of its neighbours is weighed."""

    neighbour_sigma_um: tuple[float, ...] = (3.5, 0.7, 0.7)  # within which a head can be, or hide, another
    proximity_range: tuple[float, float] = (0.1, 0.4)  # over which the probability of occlusion rises to its maximum
    spine_logit_weight: float = 0.75  # in the presence logit. The head logit has the rest
    min_reference_logit: float = 0.5  # the median spine logit of the sites that equalize intensity between keyframes


PARAMETERS = Parameters()


@dataclass(frozen=True, eq=False)
class SiteEvidence:
    """The observations of every site in every keyframe.

    Attributes
    ----------
    positions_um : ndarray, shape (sites, keyframes, 3)
        The z, y and x, in the coordinates of each keyframe.
    head_logits, spine_logits : ndarray, shape (sites, keyframes)
        As in `HeadDetections`. `MIN_HEAD_LOGIT` where there is no peak, and NaN where the site is out of view.
    neighbour_proximities : ndarray, shape (sites, keyframes)
        The maximum, over the other sites' peaks, of their spine probability times a Gaussian of their distance.
    log_intensities : ndarray, shape (sites, keyframes)
        The fluorescence at the site, relative to that of the persistent spines in the same keyframe.
        0 in a series of one imaging session.
    features : ndarray of float32, shape (sites, features)
        The probability-weighted mean over the site's peaks.
    """

    positions_um: Array
    head_logits: Array
    spine_logits: Array
    neighbour_proximities: Array
    log_intensities: Array
    features: Array

    @classmethod
    def from_sites(
        cls, sites: Sites, origins_um: Sequence[Array], detections: Sequence[KeyframeDetections], series: Series
    ) -> SiteEvidence:
        """Look up each site's peaks, and transform its positions back to each keyframe.

        Parameters
        ----------
        sites : Sites
            In template coordinates.
        origins_um : sequence of ndarray, shape (3,)
            The origin of each keyframe's template in those coordinates.
        detections : sequence of KeyframeDetections
            One for each keyframe.
        series : Series
            The series of the keyframes.
        """
        positions_um = sites.positions_um.copy()
        head_logits, spine_logits = np.full((2, *sites.peak_indices.shape), MIN_HEAD_LOGIT)
        proximities, log_intensities = np.zeros((2, *sites.peak_indices.shape))
        features = np.zeros((len(positions_um), detections[0].heads.features.shape[1]), np.float32)
        for index, (keyframe, origin_um) in enumerate(zip(detections, origins_um, strict=True)):
            has_peak = sites.peak_indices[:, index] >= 0
            peaks = sites.peak_indices[has_peak, index]
            head_logits[has_peak, index] = keyframe.heads.head_logits[peaks]
            spine_logits[has_peak, index] = np.maximum(keyframe.heads.spine_logits[peaks], MIN_HEAD_LOGIT)
            features[has_peak] += expit(head_logits[has_peak, index, None]) * keyframe.heads.features[peaks]
            warped_um = warp_positions(keyframe.alignment.warp, positions_um[:, index] - origin_um)
            positions_um[:, index] = warped_um
            head_logits[~has_peak & ~keyframe.is_in_view(warped_um), index] = np.nan
            proximities[:, index] = _compute_proximities(warped_um, sites.peak_indices[:, index], keyframe.heads)
            log_intensities[:, index] = keyframe.sample_log_intensities(warped_um, series)

        # Blur dims every head, so each keyframe's median offset is subtracted.
        is_reference = np.median(spine_logits, axis=1) > PARAMETERS.min_reference_logit
        if is_reference.any():
            references = log_intensities[is_reference]
            log_intensities -= np.median(references - np.median(references, axis=1, keepdims=True), axis=0)
        spine_logits[np.isnan(head_logits)] = np.nan
        features /= np.where(sites.peak_indices >= 0, expit(head_logits), 0).sum(1, keepdims=True)
        return cls(positions_um, head_logits, spine_logits, proximities, log_intensities, features)

    @property
    def is_detected(self) -> Array:
        """Whether there is a peak, as bool of shape (sites, keyframes)."""
        return np.asarray(self.head_logits > MIN_HEAD_LOGIT)

    def get_observations(self, sites: Array) -> tuple[Array, Array]:
        """Return the lifetime model's inputs for some sites.

        Parameters
        ----------
        sites : ndarray of int, shape (n,)
            Site indices.

        Returns
        -------
        logits : ndarray, shape (n, keyframes)
            A weighted mean of the head and spine logits.
        crowding : ndarray, shape (n, keyframes)
            From 0 to 1: how far a neighbour can explain that the site has no peak.
        """
        head_logits = self.head_logits[sites]
        logits = head_logits + PARAMETERS.spine_logit_weight * (self.spine_logits[sites] - head_logits)
        crowding = np.interp(self.neighbour_proximities[sites], PARAMETERS.proximity_range, (0, 1))
        return logits, np.where(head_logits > MIN_HEAD_LOGIT, 0, crowding)


def _compute_proximities(positions_um: Array, peak_indices: Array, heads: HeadDetections) -> Array:
    """Return `neighbour_proximities` for one keyframe, from the sites' (n, 3) positions and (n,) peak indices."""
    detected_sites = np.flatnonzero(peak_indices >= 0)
    scaled = positions_um / PARAMETERS.neighbour_sigma_um
    sites, columns, distances = find_near_pairs(scaled, scaled[detected_sites], 3)
    neighbours = detected_sites[columns]
    weights = (neighbours != sites) * expit(heads.spine_logits[peak_indices[neighbours]])
    proximities = np.zeros(len(positions_um))
    np.maximum.at(proximities, sites, weights * np.exp(-0.5 * distances**2))
    return proximities
