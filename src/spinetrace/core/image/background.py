"""Estimation of the background intensity and the noise model of a frame."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.blur import blur_image
from spinetrace.core.numerics.compiled import Array, jit_nogil
from spinetrace.core.numerics.imaging import select_quantile

_BLOCK_SIZE = round(0.4 * MICRON)
_MAD_TO_SIGMA = 1.4826
_FOUR_NEIGHBOURS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class Parameters(NamedTuple):
    """Fixed parameters of background and noise estimation."""

    baseline_quantile: float = 0.25  # of the block means: the initial background
    structure_sigmas: float = 3.5  # a block that exceeds the background by this many σ is excluded from the fit
    fine_sigma_blocks: float = 1.6 * MICRON / _BLOCK_SIZE  # smoothing of the background: wider than a spine
    coarse_sigma_blocks: float = 4.8 * MICRON / _BLOCK_SIZE  # smoothing where no background block is near
    coarse_weight: float = 0.03  # local fraction of background blocks at which both scales have equal weight
    dark_quantile: float = 0.6  # of the intensity: pixels below it give the dark noise
    peak_quantile: float = 0.98  # of the intensity: represents the dendrite
    bright_fraction: float = 0.4  # of the peak intensity: pixels above it give the shot noise
    min_noise_fraction: float = 0.004  # of the peak intensity: minimum σ, for an image whose dark pixels are clipped
    correlated_ratio_range: tuple[float, float] = (15, 300)  # dark variance / high-pass variance after resampling
    max_shot_noise_ratio: float = 100.0  # of the high-pass variance of bright pixels to that of dark pixels


PARAMETERS = Parameters()


class NoiseModel(NamedTuple):
    """Poisson-Gaussian noise: the variance of a grid pixel is ``dark_variance + gain × intensity``.

    Attributes
    ----------
    dark_variance : float
        In grey values², scaled as if grid pixels were independent.
    gain : float
        Variance per grey value of background-free intensity.
    """

    dark_variance: float
    gain: float


def estimate_background(image: Array, observed: Array) -> Array:
    """Fit a smooth surface to the blocks of an image that contain no structure.

    Parameters
    ----------
    image : (height, width) float32
        Intensity on the working grid.
    observed : (height, width) bool
        False where data are missing.

    Returns
    -------
    (height, width) float32
        The background. Zero if no block has enough data.
    """
    blocks, usable = _compute_block_means(image, observed)
    if not usable.any():
        return np.zeros_like(image)
    baseline = select_quantile(blocks[usable], PARAMETERS.baseline_quantile)
    surface = _fit_background_surface(blocks - baseline, usable)
    return cv2.resize(surface + baseline, None, fx=_BLOCK_SIZE, fy=_BLOCK_SIZE)[: image.shape[0], : image.shape[1]]


def estimate_noise(signal: Array, smoothed_signal: Array, observed: Array) -> NoiseModel:
    """Estimate the dark variance and the shot-noise gain from median absolute deviations.

    Parameters
    ----------
    signal, smoothed_signal : (height, width) float32
        Background-free intensity, and a slightly smoothed copy.
    observed : (height, width) bool
        False where data are missing.

    Returns
    -------
    NoiseModel
        Unit variance and zero gain if fewer than 16 sampled pixels are observed.
    """
    is_observed = observed[::2, ::2]
    intensity = smoothed_signal[::2, ::2][is_observed]
    if intensity.size < 16:
        return NoiseModel(1.0, 0.0)
    dark_threshold = select_quantile(intensity, PARAMETERS.dark_quantile)
    peak_intensity = select_quantile(intensity, PARAMETERS.peak_quantile)
    peak_intensity = max(peak_intensity, 1e-3 * float(intensity.max()), 1e-12)
    # Resampling, compression and slow detectors correlate neighbours. The variance of a blurred copy counts
    # independent grid pixels only: a blur of σ averages 4πσ² of them.
    is_dark = intensity <= dark_threshold
    coarse = blur_image(signal, 1.0)[::2, ::2][is_observed][is_dark]
    median_deviation = select_quantile(np.abs(coarse - select_quantile(coarse, 0.5)), 0.5)
    variance = 4 * np.pi * (_MAD_TO_SIGMA * median_deviation) ** 2
    variance = max(variance, (PARAMETERS.min_noise_fraction * peak_intensity) ** 2)
    is_bright = intensity > PARAMETERS.bright_fraction * peak_intensity
    if not is_bright.any():
        return NoiseModel(float(variance), 0.0)
    # A fourth difference multiplies white variance by 70, and suppresses smooth structure.
    differences = _compute_fourth_difference(signal)[is_observed]
    dark_high_pass, bright_high_pass = (
        (_MAD_TO_SIGMA * select_quantile(differences[selection], 0.5)) ** 2 / 70 for selection in (is_dark, is_bright)
    )
    # It underestimates correlated noise, by the same factor in bright and dark pixels. Compression flattens only the
    # dark pixels, which gives a higher ratio of bright to dark variance than shot noise can.
    min_ratio, max_ratio = PARAMETERS.correlated_ratio_range
    is_correlated = (
        0 < bright_high_pass < PARAMETERS.max_shot_noise_ratio * dark_high_pass
        and min_ratio * dark_high_pass < variance < max_ratio * dark_high_pass
    )
    correlation_factor = min(variance / dark_high_pass, PARAMETERS.max_shot_noise_ratio) if is_correlated else 1
    shot_variance = max(correlation_factor * bright_high_pass - variance, 0)
    return NoiseModel(float(variance), float(shot_variance / select_quantile(intensity[is_bright], 0.5)))


@jit_nogil
def _compute_fourth_difference(signal: Array) -> Array:
    """Return the absolute fourth difference along x, at every second row and column."""
    row_count, column_count = signal.shape
    differences = np.empty(((row_count + 1) // 2, (column_count + 1) // 2), np.float32)
    for row in range(len(differences)):
        for column in range(differences.shape[1]):
            y, x = 2 * row, max(min(2 * column, column_count - 3), 2)
            outer, inner = signal[y, x - 2] + signal[y, x + 2], signal[y, x - 1] + signal[y, x + 1]
            differences[row, column] = abs(outer - 4 * inner + 6 * signal[y, x])
    return differences


def _compute_block_means(image: Array, observed: Array) -> tuple[Array, Array]:
    """Return the mean of each block, and whether more than half of the block is observed."""

    def average_blocks(values: Array) -> Array:
        bottom, right = (-side % _BLOCK_SIZE for side in values.shape)
        padded = cv2.copyMakeBorder(values, 0, bottom, 0, right, cv2.BORDER_CONSTANT)
        return cv2.resize(padded, None, fx=1 / _BLOCK_SIZE, fy=1 / _BLOCK_SIZE, interpolation=cv2.INTER_AREA)

    weights = observed.astype(np.float32)
    observed_fractions = average_blocks(weights)
    means = average_blocks(image * weights) / np.maximum(observed_fractions, 1 / _BLOCK_SIZE**2)
    return means, observed_fractions > 0.5


def _fit_background_surface(excess: Array, usable: Array) -> Array:
    """Fit the block means in `excess` by normalized convolution, iteratively excluding bright blocks."""
    surface = np.zeros_like(excess)
    min_count = 0.1 * np.count_nonzero(usable)
    for _ in range(3):
        # Structures only add intensity, so the blocks below the surface give the variance of the background alone.
        residuals = (excess - surface) * usable
        deficits = residuals[residuals < 0].astype(float)
        threshold = PARAMETERS.structure_sigmas * math.sqrt(deficits @ deficits / max(len(deficits), min_count))
        is_structure = cv2.dilate((residuals > threshold).view(np.uint8), _FOUR_NEIGHBOURS)
        weights = (usable > is_structure).astype(np.float32)
        terms = cv2.merge([excess * weights, weights])
        fine_sums = blur_image(terms, PARAMETERS.fine_sigma_blocks)
        coarse_sums = blur_image(terms, PARAMETERS.coarse_sigma_blocks)
        coarse_mean = coarse_sums[..., 0] / (coarse_sums[..., 1] + 1e-12)
        coarse_weight = PARAMETERS.coarse_weight
        surface = (fine_sums[..., 0] + coarse_weight * coarse_mean) / (fine_sums[..., 1] + coarse_weight)
    return surface
