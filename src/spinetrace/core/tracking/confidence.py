"""The confidence of a segmentation, from the posterior over its shape."""

import math

import numpy as np

from spinetrace.core.inference.smoother import Estimate
from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.compiled import Array, jit, to_unsigned
from spinetrace.core.numerics.imaging import invert_affine, offset_affine, warp_affine
from spinetrace.core.numerics.patch import Patch

REVIEW_CONFIDENCE_THRESHOLD = 0.6
"""Segmentations with a lower confidence are counted as needing review."""


def estimate_confidence(linearisation: Linearisation, estimate: Estimate, window: Patch) -> tuple[float, float, Patch]:
    """Estimate the confidence of a segmentation, and the probability that each pixel belongs to it.

    Parameters
    ----------
    linearisation : Linearisation
        The level set and its derivatives at the mean state.
    estimate : Estimate
        The posterior in this frame.
    window : Patch
        The region of the image for the probability map. Its values are not used.

    Returns
    -------
    confidence : float
        From 0 to 1.
    expected_dice : float
        Between the mean mask and a sample from the posterior.
    probability : Patch of uint8
        The probability of being inside, scaled to 0-255.
    """
    basis = linearisation.basis
    weighted_basis = basis @ estimate.covariance.astype(np.float32, copy=False)
    inside, expected_dice = _compute_inside_probability(linearisation.distance, basis, weighted_basis)
    top, left = window.top, window.left
    to_window = offset_affine(linearisation.to_image, top, left)
    resampled = warp_affine(inside, invert_affine(to_window), window.values.shape, 0.0)
    probability = (255 * estimate.presence * resampled).astype(np.uint8)
    confidence = abs(2 * estimate.presence - 1)
    if estimate.presence > 0.5:  # penalize shape uncertainty, unexplained intensity and competing modes
        confidence *= expected_dice * (1 - estimate.relative_residual) * estimate.mode_weight
    return confidence, expected_dice, Patch(top, left, probability)


@jit
def _compute_inside_probability(distance: Array, basis: Array, weighted_basis: Array) -> tuple[Array, float]:
    """Return P(φ < 0) at each pixel, and the expected Dice coefficient between the mean and a posterior sample."""
    inside = np.empty(distance.shape, np.float32)
    intersection = area_sum = 1e-9
    for row in range(distance.shape[0]):
        for column in range(distance.shape[1]):
            pixel = to_unsigned(row * distance.shape[1] + column)
            variance = np.float32(0.01)
            for k in range(basis.shape[1]):
                variance += weighted_basis[pixel, k] * basis[pixel, k]
            z_score = distance[row, column] / math.sqrt(abs(variance))
            inside[row, column] = 0.5 * math.erfc(z_score / math.sqrt(2)) if z_score < 4 else 0.0
            intersection += 2 * inside[row, column] * (z_score < 0)
            area_sum += inside[row, column] + (z_score < 0)
    return inside, intersection / area_sum
