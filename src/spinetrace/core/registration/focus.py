"""Estimates the defocus of one image relative to another.

Both images are sampled at every `STRIDE`-th grid pixel, and their missing pixels are NaN.
"""

import numpy as np

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.blur import compute_local_mean
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.registration.registration_image import STRIDE

_BASIS_SIGMA = 0.3 * MICRON  # of the blurred regressor
_NARROW_SIGMA = 0.15 * MICRON  # of the low-pass instrument
_WIDE_SIGMA = 0.45 * MICRON  # subtracted from the low-pass instrument to give the band-pass one
_SATURATION = 0.33  # the blurred regressor's coefficient saturates as the blur exceeds a shaft's width
_MAX_BLURRED_FRACTION = 2.5  # below 1 / _SATURATION, where the variance diverges


def compute_blur_basis(reference: Array) -> Array:
    """Compute the regressors and instruments that `estimate_blur_variance` needs of a reference image.

    Parameters
    ----------
    reference : (height, width) float32 array

    Returns
    -------
    (4, height, width) float32 array
        The image itself, a blurred copy, a low-pass copy and a band-pass copy.
    """
    observed = np.isfinite(reference)
    filled = np.where(observed, reference, 0)
    blurred = compute_local_mean(filled, observed, _BASIS_SIGMA / STRIDE)
    narrow = compute_local_mean(filled, observed, _NARROW_SIGMA / STRIDE)
    wide = compute_local_mean(filled, observed, _WIDE_SIGMA / STRIDE)
    return np.stack([reference, blurred, narrow, narrow - wide])


def estimate_blur_variance(basis: Array, image: Array) -> float:
    """Estimate the variance of the Gaussian blur that `image` has in addition to the reference's.

    Fits `image = a × reference + b × blurred reference` by instrumental variables. The instruments are smooth, so the
    reference's noise biases neither coefficient.

    Parameters
    ----------
    basis : (4, height, width) float32 array
        From `compute_blur_basis`.
    image : (height, width) float32 array
        Registered to the reference.

    Returns
    -------
    float
        σ² in squared grid pixels. Negative if `image` is sharper than the reference.
    """
    overlap = np.isfinite(image + basis[0])
    variables = np.where(overlap, [basis[0], basis[1], image], 0).reshape(3, -1)
    instruments = basis[2:].reshape(2, -1)
    low_pass_moments, band_pass_moments = (instruments @ variables.T).tolist()
    low_sharp, low_blurred, low_image = low_pass_moments
    band_sharp, band_blurred, band_image = band_pass_moments
    # Cramer's rule. Only the coefficients' signs and ratio matter, so they are multiplied by the determinant, which
    # may be zero, and not divided by it.
    determinant = low_sharp * band_blurred - low_blurred * band_sharp
    sharp_coefficient = (low_image * band_blurred - low_blurred * band_image) * determinant
    blurred_coefficient = (low_sharp * band_image - band_sharp * low_image) * determinant
    gain = sharp_coefficient + blurred_coefficient
    blurred_fraction = min(blurred_coefficient / gain, _MAX_BLURRED_FRACTION) if gain > 0 else 0.0
    return float(_BASIS_SIGMA**2 * blurred_fraction * (1 - _SATURATION) / (1 - _SATURATION * blurred_fraction))
