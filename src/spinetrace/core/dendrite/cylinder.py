"""Estimates a shaft's radius and the microscope's lateral blur from the shaft's transverse intensity profile.

The model is the projection of a filled cylinder of radius r, √(r² - u²) at distance u from the axis, convolved with
a Gaussian. It is fitted by grid search. All lengths are in grid pixels.
"""

from functools import cache

import numpy as np

from spinetrace.core.dendrite.tube import HALF_WIDTH, Tube
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array

_RADII = np.arange(0.1, 1.5, 0.01) * MICRON
_BLUR_SIGMAS = np.arange(0.08, 0.45, 0.005) * MICRON
_SAMPLES_PER_PIXEL = 4
_PRIOR_BLUR_SIGMA = 0.18 * MICRON  # typical of two-photon microscopes
_PRIOR_LOG_BLUR_STD = 0.3
_MODEL_ERROR = 0.01  # of the peak: the RMS difference between a real profile and the closest cylinder's
_MIN_PROFILE_VALUE = 0.2  # of the peak: below this, out-of-focus background and spines dominate


def fit_radius(tube: Tube, blur_sigma: float) -> float:
    """Fit the radius of a shaft whose blur is known.

    Parameters
    ----------
    tube : Tube
    blur_sigma : float
        σ of the total blur of the image that `tube` was fitted to, in grid pixels.

    Returns
    -------
    float
        The radius in grid pixels where `tube.width` is 1.
    """
    blur_index = np.abs(_BLUR_SIGMAS * np.median(tube.width) - blur_sigma).argmin()
    return float(_RADII[_compute_profile_errors(tube)[blur_index].argmin()])


def fit_blur(tube: Tube, smoothing_sigma: float) -> float:
    """Estimate the microscope's lateral blur, by maximum a posteriori with a log-normal prior.

    The prior is needed because a thin shaft resembles a thinner one with more blur, and because out-of-focus
    background also widens the profile.

    Parameters
    ----------
    tube : Tube
    smoothing_sigma : float
        σ of the smoothing that preprocessing applied to the image, in grid pixels. It is subtracted in quadrature.

    Returns
    -------
    float
        σ in grid pixels.
    """
    total_sigmas = _BLUR_SIGMAS * np.median(tube.width)
    optical_sigmas = np.sqrt(np.maximum(total_sigmas**2 - smoothing_sigma**2, _BLUR_SIGMAS[0] ** 2))
    data_costs = _compute_profile_errors(tube).min(1) / _MODEL_ERROR**2
    prior_costs = (np.log(optical_sigmas / _PRIOR_BLUR_SIGMA) / _PRIOR_LOG_BLUR_STD) ** 2
    return float(optical_sigmas[(data_costs + prior_costs).argmin()])


def estimate_cylinder_radius(half_width: float, blur_sigma: float) -> float:
    """Find the radius of the cylinder whose blurred profile has a given half width at half maximum.

    Parameters
    ----------
    half_width : float
        In grid pixels.
    blur_sigma : float
        σ of the blur, in grid pixels.

    Returns
    -------
    float
        The radius in grid pixels, limited to the tabulated range of 0.1 to 1.5 µm.
    """
    profiles = _tabulate_profiles()[np.abs(_BLUR_SIGMAS - blur_sigma).argmin()]
    pixel = min(int(half_width), HALF_WIDTH - 1)
    heights = profiles[:, pixel] + (half_width - pixel) * (profiles[:, pixel + 1] - profiles[:, pixel])
    return float(np.interp(0.5, heights, _RADII))


def _compute_profile_errors(tube: Tube) -> Array:
    """Return (blurs, radii): the mean squared difference between each model profile and that of `tube`."""
    profile = tube.profile[: HALF_WIDTH + 1]
    is_fitted = profile > _MIN_PROFILE_VALUE
    return np.asarray(((_tabulate_profiles()[..., is_fitted] - profile[is_fitted]) ** 2).mean(2))


@cache
def _tabulate_profiles() -> Array:
    """Return (blurs, radii, HALF_WIDTH + 1): the model profiles by distance from the axis, with a peak of 1."""
    offsets = np.arange(-HALF_WIDTH * _SAMPLES_PER_PIXEL, HALF_WIDTH * _SAMPLES_PER_PIXEL + 1) / _SAMPLES_PER_PIXEL
    half_chords = np.sqrt(np.maximum(_RADII[:, None] ** 2 - offsets**2, 0))
    gaussians = np.exp(-0.5 * ((offsets[:, None] - np.arange(HALF_WIDTH + 1)) / _BLUR_SIGMAS[:, None, None]) ** 2)
    profiles = half_chords @ gaussians
    return np.asarray(profiles / profiles[..., :1])
