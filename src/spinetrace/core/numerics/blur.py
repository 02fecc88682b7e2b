"""Gaussian filters with zero padding."""

import math
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array, jit, jit_inline, jit_nogil, to_runtime_int, to_unsigned


def blur_image(image: Array, sigma: float) -> Array:
    """Apply a Gaussian filter to one image.

    Parameters
    ----------
    image : (height, width) or (height, width, channels) float32 ndarray
    sigma : float
        In pixels.

    Returns
    -------
    float32 ndarray
        With the shape of `image`.
    """
    taps = get_gaussian_taps(sigma)
    return cv2.sepFilter2D(image, -1, taps, taps, borderType=cv2.BORDER_CONSTANT)


@lru_cache(256)
def get_gaussian_taps(sigma: float) -> Array:
    """Return float32 filter taps that sum to 1, for `sigma` in samples. The array is shared: do not modify it."""
    return _build_gaussian_taps(float(sigma))


def compute_local_mean(image: Array, weights: Array, sigma: float) -> Array:
    """Compute a weighted Gaussian mean around each pixel (normalized convolution).

    Parameters
    ----------
    image : (height, width) ndarray
        Finite values.
    weights : (height, width) bool or float ndarray
        Pixels of weight 0 are excluded.
    sigma : float
        In pixels.

    Returns
    -------
    (height, width) float32 ndarray
        0 where all pixels within the filter's radius have weight 0.
    """
    image = image.astype(np.float32, order="C", copy=False)
    if weights.dtype == bool and weights.all():
        return np.asarray(blur_image(image, sigma) / compute_edge_weights(image.shape[0], image.shape[1], sigma))
    weights = weights.astype(np.float32, order="C", copy=False)
    return np.asarray(blur_image(image * weights, sigma) / (blur_image(weights, sigma) + np.float32(1e-12)))


def compute_edge_weights(height: int, width: int, sigma: float) -> Array:
    """Compute the fraction of a Gaussian filter's weight that lies inside an image, at each pixel.

    Parameters
    ----------
    height, width : int
        The image's shape.
    sigma : float
        In pixels.

    Returns
    -------
    (height, width) float32 ndarray
        Dividing the result of `blur_image` by this corrects for the zero padding.
    """
    return np.asarray(_compute_axis_weights(height, sigma)[:, None] * _compute_axis_weights(width, sigma))


@lru_cache(32)
def _compute_axis_weights(length: int, sigma: float) -> Array:
    """Return the one-dimensional blur of `length` ones."""
    return np.asarray(ndimage.convolve1d(np.ones(length, np.float32), get_gaussian_taps(sigma), mode="constant"))


@jit_nogil
def blur_batch(images: Array, batch_size: int, sigma: float, row_step: int) -> Array:
    """Apply a separable Gaussian filter to interleaved images. Unlike `blur_image`, kernels can call it.

    Parameters
    ----------
    images : (height, width × batch_size) float32 ndarray
        C-contiguous, with the image index varying fastest.
    batch_size : int
        The number of images.
    sigma : float
        In pixels.
    row_step : int
        Only every `row_step`-th row is computed.

    Returns
    -------
    (ceil(height / row_step), width × batch_size) float32 ndarray
    """
    taps = _build_gaussian_taps(max(sigma, 0.0))
    height, length = images.shape
    flat = images.ravel()
    radius = len(taps) // 2
    row_count = (height - 1) // row_step + 1
    padded_row = np.zeros(length + 2 * radius * batch_size, np.float32)
    blurred = np.empty(row_count * length, np.float32)
    for index in range(row_count):
        top = index * row_step - radius
        low = max(-top, 0)
        high = min(height - top, len(taps))
        _convolve_line(padded_row, radius * batch_size, length, flat, top * length, length, taps, low, high)
        _convolve_line(blurred, index * length, length, padded_row, 0, batch_size, taps, to_runtime_int(0), len(taps))
    return blurred.reshape(row_count, length)


@jit
def _build_gaussian_taps(sigma: float) -> Array:
    """Return float32 filter taps that sum to 1, truncated at 2.7 σ."""
    radius = int(2.7 * sigma + 0.5)
    taps = np.zeros(2 * radius + 1, np.float32)
    total = 0.0
    for k in range(radius + 1):
        taps[radius - k] = taps[radius + k] = math.exp(-0.5 * (k / sigma) ** 2) if k else 1.0
        total += (2 if k else 1) * taps[radius + k]
    for k in range(len(taps)):
        taps[k] /= total
    return taps


@jit_inline
def _convolve_line(
    target: Array, start: int, length: int, source: Array, offset: int, stride: int, taps: Array, low: int, high: int
) -> None:
    """Set target[start + i] = Σ taps[k] × source[offset + k × stride + i], for low ≤ k < high, nine taps a pass."""
    for first_tap in range(low, high, 9):
        source_start = offset + first_tap * stride
        last_tap = high - first_tap - 1
        leading_taps = _get_three_taps(taps, first_tap, high)
        middle_taps = _get_three_taps(taps, first_tap + 3, high)
        trailing_taps = _get_three_taps(taps, first_tap + 6, high)
        nine_taps = leading_taps + middle_taps + trailing_taps
        for i in range(length):
            value = target[to_unsigned(start + i)] if first_tap > low else np.float32(0)
            for k in range(9):
                value += nine_taps[k] * source[to_unsigned(source_start + min(k, last_tap) * stride + i)]
            target[to_unsigned(start + i)] = value


@jit_inline
def _get_three_taps(taps: Array, k: int, high: int) -> tuple[Any, Any, Any]:
    """Return taps k to k + 2, with zero from `high` on, as a tuple so that they stay in registers."""
    zero = np.float32(0)
    return taps[k] if k < high else zero, taps[k + 1] if k + 1 < high else zero, taps[k + 2] if k + 2 < high else zero
