"""Features beyond the network's receptive field that affect whether an annotator counts a head as a spine."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit

from spinetrace.core.detection.network import OUTPUT_STRIDE
from spinetrace.core.detection.normalization import INPUT_PITCH_UM, NormalizedImage
from spinetrace.core.detection.point_set_registration import find_near_pairs
from spinetrace.core.numerics.compiled import Array


class ContextFeatures[T](NamedTuple):
    """The context features of a head. The network's constant `context_weights` holds the logit weight of each.

    Attributes
    ----------
    log_relative_intensity
        The log of the head's intensity divided by the local intensity scale.
    log_relative_scale
        The log of the local intensity scale divided by that of the brightest spiny dendrites, ignoring somata.
    nearby_shaft_logit
        The maximum shaft logit within 2 µm, clipped and offset.
    shaft_probability
        The probability of a shaft's centre line at the head.
    unobserved_fraction
        The fraction of the head's neighbourhood that was not scanned.
    stronger_peak_proximity
        The Gaussian proximity to a peak with a higher spine logit, which may belong to the same spine.
    mean_spine_logit
        The weighted mean over the frame's heads. Where all heads are distinct, annotators skip faint ones.
    is_stack
        Whether the image has more than one level.
    """

    log_relative_intensity: T
    log_relative_scale: T
    nearby_shaft_logit: T
    shaft_probability: T
    unobserved_fraction: T
    stronger_peak_proximity: T
    mean_spine_logit: T
    is_stack: T


_SHAFT_SEARCH_RADIUS = np.array([2, 10, 10])  # elements of the shaft logit map: 2 µm
_BORDER_RADIUS_UM = 0.8
_SAME_SPINE_SIGMA_UM = np.array([5.0, 0.65, 0.65])  # between two peaks on one spine
_BASELINE_INTENSITY = 0.3
_BASELINE_SPINE_LOGIT = 1.5


def compute_context_features(
    positions_um: Array, peak_indices: Array, spine_logits: Array, image: NormalizedImage, shaft_logits: Array
) -> Array:
    """Compute the context features of the heads in one frame.

    Parameters
    ----------
    positions_um : ndarray, shape (heads, 3)
        The z, y and x of the heads.
    peak_indices : ndarray of int, shape (heads, 3)
        The indices of the heads into `shaft_logits`.
    spine_logits : ndarray, shape (heads,)
        The network's logit that each head is a spine.
    image : NormalizedImage
        The network's input.
    shaft_logits : ndarray, shape (levels, height, width)
        The network's map of shaft centre lines.

    Returns
    -------
    ndarray, shape (heads, 8)
        One column for each field of `ContextFeatures`.
    """
    head_count = len(positions_um)
    if not head_count:
        return np.zeros((0, len(ContextFeatures._fields)))
    intensities, scales = image.sample_intensities(peak_indices[:, 0], OUTPUT_STRIDE * (peak_indices[:, 1:] + 0.5))

    box_starts = np.maximum(peak_indices - _SHAFT_SEARCH_RADIUS, 0)
    box_stops = peak_indices + _SHAFT_SEARCH_RADIUS + 1
    boxes = zip(box_starts, box_stops, strict=True)
    nearby_logits = np.array(
        [shaft_logits[*map(slice, start, stop, strict=True)].max() for start, stop in boxes], float
    )

    kernel_size = 2 * round(_BORDER_RADIUS_UM / INPUT_PITCH_UM / OUTPUT_STRIDE) + 1
    observed = cv2.resize(image.observed, shaft_logits.shape[:0:-1]).astype(np.float32)
    observed_fraction = cv2.blur(observed, (kernel_size, kernel_size), borderType=cv2.BORDER_CONSTANT)

    weights = expit(2 * spine_logits - 1)
    reference_scale = np.quantile(scales, 0.7, weights=weights**2, method="inverted_cdf")
    mean_logit = (weights @ spine_logits + _BASELINE_SPINE_LOGIT) / (weights.sum() + 1)
    columns = ContextFeatures(
        log_relative_intensity=np.log(intensities.clip(0.03, 1) / _BASELINE_INTENSITY),
        log_relative_scale=np.log(np.clip(scales / reference_scale, 0.35, 1)),
        nearby_shaft_logit=nearby_logits.clip(-3, 1) - 1,
        shaft_probability=expit(shaft_logits[*peak_indices.T].astype(float)),
        unobserved_fraction=1 - observed_fraction[*peak_indices[:, 1:].T],
        stronger_peak_proximity=_compute_stronger_peak_proximity(positions_um, spine_logits),
        mean_spine_logit=np.full(head_count, max(mean_logit, 0.7) - _BASELINE_SPINE_LOGIT),
        is_stack=np.full(head_count, len(image) > 1),
    )
    return np.column_stack(columns)


def _compute_stronger_peak_proximity(positions_um: Array, spine_logits: Array) -> Array:
    """Return each head's Gaussian proximity, in [0, 1], to the nearest head that has a higher logit."""
    scaled_positions = positions_um / _SAME_SPINE_SIGMA_UM
    heads, neighbours, distances = find_near_pairs(scaled_positions, scaled_positions, 3)
    is_stronger = spine_logits[neighbours] > spine_logits[heads]
    proximities = np.zeros(len(positions_um))
    np.maximum.at(proximities, heads, is_stronger * np.exp(-0.5 * distances**2))
    return proximities
