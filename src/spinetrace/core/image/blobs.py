"""Gaussian blobs that the shaft model does not explain: spine heads, tracked or not, and debris."""

import math
from typing import NamedTuple

import numpy as np

from spinetrace.core.image.background import NoiseModel
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.blur import blur_image
from spinetrace.core.numerics.compiled import Array, jit, jit_inline, jit_nogil

_RENDER_RADIUS_SIGMAS = 3.2  # truncation radius of a rendered blob


class Parameters(NamedTuple):
    """Fixed parameters of blob detection. Lengths are in grid pixels."""

    fine_sigma: float = 0.15 * MICRON  # the two scales of the difference of Gaussians, matched to a spine head
    coarse_sigma: float = 0.3 * MICRON
    min_noise_sigmas: float = 4.5  # detection threshold, in σ of the noise
    min_shaft_fraction: float = 0.02  # of the shaft intensity: a weaker response is a residual of the shaft fit
    min_contrast: float = 0.1  # of the blob's intensity: a weaker response is out-of-focus background
    min_peak_ratio: float = 0.45  # of the coarse to the fine response: σ = 0.18 µm
    max_peak_ratio: float = 0.72  # σ = 0.39 µm


PARAMETERS = Parameters()


def find_blobs(residual_image: Array, shaft_intensity: Array, noise: NoiseModel) -> Array:
    """Detect blobs as local maxima of a difference of Gaussians.

    Parameters
    ----------
    residual_image : (height, width) float32
        Intensity less the background and the shafts.
    shaft_intensity : (height, width) float32
        The fitted shafts, which raise the detection threshold.
    noise : NoiseModel
        Of the same plane.

    Returns
    -------
    (blobs, 4) float64
        y, x, amplitude and σ of each Gaussian, with lengths in grid pixels.
    """
    smoothed = blur_image(residual_image, PARAMETERS.fine_sigma)
    return _fit_peaks(
        smoothed,
        smoothed - blur_image(residual_image, PARAMETERS.coarse_sigma),
        shaft_intensity,
        noise.dark_variance,
        noise.gain,
    )


@jit_inline
def is_local_maximum(image: Array, y: int, x: int, radius: int) -> bool:
    """Return whether no pixel in a square neighbourhood exceeds its centre.

    Parameters
    ----------
    image : (height, width) array
        Must contain the whole neighbourhood: bounds are not checked.
    y, x : int
        The centre.
    radius : int
        Half the side of the neighbourhood, in pixels.
    """
    for row in range(y - radius, y + radius + 1):
        for column in range(x - radius, x + radius + 1):
            if image[row, column] > image[y, x]:
                return False
    return True


@jit_nogil
def _fit_peaks(smoothed: Array, contrast: Array, shaft_intensity: Array, dark_variance: float, gain: float) -> Array:
    """Threshold the local maxima of `contrast` and derive the amplitude and σ of each."""
    blobs = np.empty((smoothed.size // 4 + 1, 4))
    count = 0
    for y in range(1, smoothed.shape[0] - 1):
        for x in range(1, smoothed.shape[1] - 1):
            response = contrast[y, x]
            # White noise of variance 1 has a σ of 0.126 in this difference of Gaussians.
            if response <= 0 or response**2 < (PARAMETERS.min_noise_sigmas * 0.126) ** 2 * (
                dark_variance + gain * shaft_intensity[y, x]
            ):
                continue
            if (
                response < PARAMETERS.min_shaft_fraction * shaft_intensity[y, x]
                or response < PARAMETERS.min_contrast * smoothed[y, x]
                or smoothed[y, x] <= 0
            ):
                continue
            if not is_local_maximum(contrast, y, x, 1) or count == len(blobs):
                continue
            # For a Gaussian, this is (σ² + fine_sigma²) / (σ² + coarse_sigma²).
            peak_ratio = min(max(1 - response / smoothed[y, x], PARAMETERS.min_peak_ratio), PARAMETERS.max_peak_ratio)
            variance = (peak_ratio * PARAMETERS.coarse_sigma**2 - PARAMETERS.fine_sigma**2) / (1 - peak_ratio)
            blobs[count, 0], blobs[count, 1] = y, x
            blobs[count, 2] = min(smoothed[y, x], response / (1 - peak_ratio)) * (
                1 + PARAMETERS.fine_sigma**2 / variance
            )
            blobs[count, 3] = math.sqrt(variance)
            count += 1
    return blobs[:count].copy()


@jit
def render_blobs(blobs: Array, row_count: int, column_count: int) -> Array:
    """Render the sum of Gaussian blobs.

    Parameters
    ----------
    blobs : (blobs, 4) float64
        As from `find_blobs`.
    row_count, column_count : int
        Shape of the output.

    Returns
    -------
    (row_count, column_count) float32
        Intensity.
    """
    intensity = np.zeros((row_count, column_count), np.float32)
    for index in range(len(blobs)):
        y, x, amplitude, sigma = blobs[index, 0], blobs[index, 1], blobs[index, 2], blobs[index, 3]
        for row in range(
            max(int(y - _RENDER_RADIUS_SIGMAS * sigma), 0), min(int(y + _RENDER_RADIUS_SIGMAS * sigma) + 2, row_count)
        ):
            for column in range(
                max(int(x - _RENDER_RADIUS_SIGMAS * sigma), 0),
                min(int(x + _RENDER_RADIUS_SIGMAS * sigma) + 2, column_count),
            ):
                intensity[row, column] += amplitude * math.exp(-0.5 * ((row - y) ** 2 + (column - x) ** 2) / sigma**2)
    return intensity
