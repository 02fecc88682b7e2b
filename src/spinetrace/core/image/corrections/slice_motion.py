"""Lateral motion between the slices of a stack, distinguished from the slope of the structures in it.

The displacement between adjacent slices is modelled as slope + motion + noise. The slope is a Gaussian process that is
smooth in z. The motion is independent jitter, plus a few displaced slices and lasting jumps, which are chosen by
forward selection on the marginal likelihood (Tipping and Faul 2003). The posterior mean of the motion is removed.
"""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.image.corrections.translation import PlaneRegistration, Translation
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Fixed parameters of the estimation of slice motion."""

    min_slice_count: int = 4  # fewer slices give no slope to compare with
    min_jump_um: float = 0.35  # departure from the local slope that shows motion; real stacks at rest reach 0.3
    min_jump_sigmas: float = 6.0
    min_jump_correlation: float = 0.5  # of two slices whose displacement counts as evidence
    large_shift_um: float = 1.5  # a larger displacement needs that correlation to be used at all
    min_shift_um: float = 0.3  # a stack whose slices all move less is left as it is
    noise_floor_um: float = 0.02  # added to the standard error of each displacement
    slope_length_um: float = 3.0  # along z, over which the slope is correlated
    slope_sigmas: tuple[float, ...] = (0.01, 0.05, 0.2, 0.8)  # candidates, in µm per µm of depth
    jitter_sigmas_um: tuple[float, ...] = (0.0, 0.1, 0.25, 0.6)  # candidates
    event_sigma_um: float = 1.0  # prior of a displaced slice or a jump
    event_penalty: float = 6.0  # log-likelihood that each must gain
    max_event_count: int = 20  # more motion than this is jitter


PARAMETERS = Parameters()
_UNKNOWN_VARIANCE_UM2 = 100.0  # of the displacement between slices with nothing in common


def estimate_slice_shifts(planes: Array, pixel_sizes_um: tuple[float, float], z_step_um: float) -> Array | None:
    """Estimate how far the specimen had moved when each slice was scanned.

    Parameters
    ----------
    planes : (slices, height, width) float32
        One stack. Missing pixels are NaN.
    pixel_sizes_um : (float, float)
        Height and width.
    z_step_um : float

    Returns
    -------
    (slices, 2) float or None
        y and x in pixels, with a median of 0. None if there is no clear evidence of motion.
    """
    if len(planes) < PARAMETERS.min_slice_count:
        return None
    registration = PlaneRegistration(planes.shape[1:], pixel_sizes_um)
    displacements = np.zeros((len(planes) - 1, 2))
    variances = np.full_like(displacements, _UNKNOWN_VARIANCE_UM2)
    correlations = np.zeros(len(displacements))
    for index, pair in enumerate(pairwise(map(registration.filter_plane, planes))):
        translation = registration.register_pair(*pair)
        if translation and _is_plausible(translation):
            displacements[index] = translation.shift_um
            variances[index] = np.diag(translation.covariance_um2) + PARAMETERS.noise_floor_um**2
            correlations[index] = translation.correlation
    is_reliable = correlations >= PARAMETERS.min_jump_correlation
    if not _has_jump(displacements[is_reliable], variances[is_reliable]):
        return None
    depths_um = z_step_um * np.arange(len(displacements))
    slope_kernel = z_step_um**2 * np.exp(-0.5 * ((depths_um[:, None] - depths_um) / PARAMETERS.slope_length_um) ** 2)
    noise_covariances = variances.T[:, None] * np.eye(len(displacements))
    fits = (
        _fit_motion(displacements.T, noise_covariances + slope_sigma**2 * slope_kernel, jitter_sigma_um)
        for slope_sigma, jitter_sigma_um in product(PARAMETERS.slope_sigmas, PARAMETERS.jitter_sigmas_um)
    )
    _, shifts_um = max(fits, key=lambda fit: fit[0])
    shifts_um -= np.median(shifts_um, axis=0)
    return shifts_um / pixel_sizes_um if np.abs(shifts_um).max() >= PARAMETERS.min_shift_um else None


def _is_plausible(translation: Translation) -> bool:
    """Return False for a large shift with a low correlation, which matches one structure to another."""
    is_large = np.hypot(*translation.shift_um) > PARAMETERS.large_shift_um
    return not is_large or translation.correlation >= PARAMETERS.min_jump_correlation


def _has_jump(displacements: Array, variances: Array) -> bool:
    """Return whether any of (pairs, 2) `displacements` clearly departs from the median of its neighbours."""
    if len(displacements) < PARAMETERS.min_slice_count - 1:
        return False
    departures = np.abs(displacements - ndimage.median_filter(displacements, (5, 1), mode="mirror"))
    # Motion that alternates in direction equals its running median, but a slope does not reverse at once.
    magnitudes = np.abs(displacements)
    reversals = np.minimum(magnitudes[1:], magnitudes[:-1]) * (displacements[1:] * displacements[:-1] < 0)
    departures[1:] = np.maximum(departures[1:], reversals)
    return bool(
        (departures > np.maximum(PARAMETERS.min_jump_um, PARAMETERS.min_jump_sigmas * np.sqrt(variances))).any()
    )


def _fit_motion(displacements: Array, static_covariances: Array, jitter_sigma_um: float) -> tuple[float, Array]:
    """Return the penalized log-likelihood of (2, pairs) `displacements`, and the (slices, 2) mean motion in µm."""
    slice_count = displacements.shape[1] + 1
    # Each row is the position of every slice under one event: a displaced slice, or a lasting jump.
    events = np.vstack([np.eye(slice_count), np.triu(np.ones((slice_count, slice_count)))[2:-1]])
    effects = np.diff(events)
    prior_variances = np.where(np.arange(len(events)) < slice_count, jitter_sigma_um**2, 0.0)
    covariances = static_covariances + (effects.T * prior_variances) @ effects
    precisions = np.linalg.inv(covariances)
    weighted_displacements = np.matvec(precisions, displacements)
    score = -0.5 * (np.linalg.slogdet(covariances)[1].sum() + (displacements * weighted_displacements).sum())
    weighted_effects = effects @ precisions
    event_variance = PARAMETERS.event_sigma_um**2
    for _ in range(PARAMETERS.max_event_count):
        projections = np.matvec(weighted_effects, displacements)
        denominators = 1 + event_variance * np.vecdot(weighted_effects, effects)
        gains = 0.5 * (event_variance * projections**2 / denominators - np.log(denominators)).sum(0)
        best = gains.argmax()
        if gains[best] < PARAMETERS.event_penalty:
            break
        score += gains[best] - PARAMETERS.event_penalty
        prior_variances[best] += event_variance
        update = event_variance * weighted_effects[:, best] / denominators[:, best, None]  # Sherman-Morrison
        weighted_effects -= (weighted_effects @ effects[best])[..., None] * update[:, None]
    return float(score), events.T @ (prior_variances * np.matvec(weighted_effects, displacements)).T
