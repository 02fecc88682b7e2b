"""Translations between planes: their estimation with a covariance, and their application in whole pixels."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Fixed parameters of the registration of two planes."""

    pitch_um: float = 0.2  # planes are binned to about this pixel size
    smoothing_sigma_um: float = 0.2  # suppresses noise
    background_sigma_um: float = 0.5  # removes the envelope of a sloping dendrite, which moves from slice to slice
    max_shift_um: float = 3.0
    tile_side_um: float = 2.0  # the errors of tiles of about the size of a spine are taken as independent
    min_peak_fraction: float = 0.8  # of the highest peak: evenly spaced spines give several, and the nearest is used
    min_correlation: float = 0.25  # after registration: less is noise, or unrelated structures


PARAMETERS = Parameters()


class Translation(NamedTuple):
    """The displacement of a plane from a reference.

    Attributes
    ----------
    shift_um : (2,) float
        y and x.
    covariance_um2 : (2, 2) float
        From the disagreement between tiles, so it covers both noise and a change of structure.
    correlation : float
        After registration.
    """

    shift_um: Array
    covariance_um2: Array
    correlation: float


class PlaneRegistration:
    """Registers planes of one shape by the cross-correlation of their band-passed intensities.

    Parameters
    ----------
    shape : (int, int)
        Height and width in pixels.
    pixel_sizes_um : (float, float)
        Height and width.
    """

    def __init__(self, shape: tuple[int, ...], pixel_sizes_um: tuple[float, float]) -> None:
        self._bin_factors = np.maximum(np.round(PARAMETERS.pitch_um / np.array(pixel_sizes_um)), 1).astype(int)
        self._shape = np.array(shape) // self._bin_factors
        self._pitches_um = self._bin_factors * pixel_sizes_um
        self._max_lags = np.minimum(np.ceil(PARAMETERS.max_shift_um / self._pitches_um).astype(int), self._shape // 3)
        self._fft_shape = [fft.next_fast_len(int(side), real=True) for side in self._shape + self._max_lags]
        self._tile_shape = np.ceil(PARAMETERS.tile_side_um / self._pitches_um).astype(int)

    def filter_plane(self, plane: Array) -> Array:
        """Return the binned, band-passed copy of a float32 `plane` that `register_pair` takes. NaN becomes 0."""
        height, width = self._shape * self._bin_factors
        binned = cv2.resize(plane[:height, :width], self._shape[::-1].tolist(), interpolation=cv2.INTER_AREA)
        is_finite = np.isfinite(binned)
        if not is_finite.any():
            return np.zeros_like(binned)
        binned = np.where(is_finite, binned - binned[is_finite].min(), np.float32(0))
        weights = is_finite.astype(np.float32)
        smoothed, background = (
            self._blur_image(binned, sigma_um) / (1 if is_finite.all() else self._blur_image(weights, sigma_um) + 1e-6)
            for sigma_um in (PARAMETERS.smoothing_sigma_um, PARAMETERS.background_sigma_um)
        )
        return np.asarray((smoothed - background) * weights)

    def register_pair(self, reference: Array, moving: Array) -> Translation | None:
        """Estimate the displacement of one filtered plane from another.

        Parameters
        ----------
        reference, moving : (rows, columns) float32
            From `filter_plane`.

        Returns
        -------
        Translation or None
            None if the planes have no structure in common within the largest shift.
        """
        spectrum = fft.rfft2(moving, self._fft_shape) * fft.rfft2(reference, self._fft_shape).conj()
        lags = [np.arange(-max_lag, max_lag + 1) for max_lag in self._max_lags]
        correlations = fft.irfft2(spectrum, self._fft_shape)[np.ix_(*lags)]
        is_candidate = correlations >= cv2.dilate(correlations, np.ones((3, 3), np.uint8))
        is_candidate &= correlations > PARAMETERS.min_peak_fraction * correlations.max()
        if not is_candidate.any():
            return None
        peak = min(np.argwhere(is_candidate) - self._max_lags, key=lambda lag: float(lag @ lag))
        if (np.abs(peak) == self._max_lags).any():
            return None
        overlaps = [
            image[max(y, 0) : len(image) + min(y, 0), max(x, 0) : image.shape[1] + min(x, 0)]
            for image, (y, x) in ((reference, -peak), (moving, peak))
        ]
        norms = [float(np.linalg.norm(overlap)) for overlap in overlaps]
        if not min(norms) > 0:
            return None
        correlation = float(correlations[*(peak + self._max_lags)]) / norms[0] / norms[1]
        if correlation < PARAMETERS.min_correlation:
            return None
        refinement = self._refine_shift(overlaps[0] / norms[0], overlaps[1] / norms[1])
        if refinement is None:
            return None
        shift, covariance = refinement
        pitches_um = self._pitches_um
        return Translation((peak + shift) * pitches_um, covariance * np.outer(pitches_um, pitches_um), correlation)

    def _refine_shift(self, reference: Array, moving: Array) -> tuple[Array, Array] | None:
        """Return one Newton step on the correlation and its sandwich covariance, or None if there is no maximum."""
        reference_gradients = np.array(np.gradient(reference))
        moving_gradients = np.array(np.gradient(moving))
        # Products of the two planes' gradients, since the square of either includes its noise.
        hessian = np.tensordot(reference_gradients, moving_gradients, ((1, 2), (1, 2))).astype(float)
        hessian = (hessian + hessian.T) / 2
        if np.linalg.eigvalsh(hessian)[0] <= 1e-6:
            return None
        scores = (moving_gradients * reference - reference_gradients * moving) / 2
        inverse_hessian = np.linalg.inv(hessian)
        shift = inverse_hessian @ scores.sum((1, 2))
        scores -= reference_gradients * np.tensordot(shift.astype(np.float32), moving_gradients, 1)
        for axis, tile_side in enumerate(self._tile_shape, 1):
            scores = np.add.reduceat(scores, np.arange(0, scores.shape[axis], tile_side), axis)
        influences = inverse_hessian @ scores.reshape(2, -1)
        return (shift, influences @ influences.T) if np.abs(shift).max() <= 1.5 else None

    def _blur_image(self, image: Array, sigma_um: float) -> Array:
        sigma_y, sigma_x = sigma_um / self._pitches_um
        return np.asarray(cv2.GaussianBlur(image, (0, 0), sigmaX=sigma_x, sigmaY=sigma_y))


def translate_plane(plane: Array, shift_px: Array, fill_value: float) -> Array:
    """Move the content of a plane by whole pixels.

    Parameters
    ----------
    plane : (height, width) array
        Not modified.
    shift_px : (2,) int
        Down and to the right.
    fill_value : float
        Of the vacated pixels. The dtype of `plane` must hold it.
    """
    height, width = plane.shape
    y, x = np.clip(shift_px, (-height, -width), (height, width))
    translated = np.full_like(plane, fill_value)
    translated[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)] = plane[
        max(-y, 0) : height - max(y, 0), max(-x, 0) : width - max(x, 0)
    ]
    return translated
