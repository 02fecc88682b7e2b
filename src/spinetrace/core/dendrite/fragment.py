"""Finds the shaft in a small crop, which may show too little of it to trace."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.dendrite.tracing import STEP_LENGTH
from spinetrace.core.image.binned_frame import Plane
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Criteria for a shaft fragment. Lengths are in grid pixels."""

    max_field_side: float = 10 * MICRON  # a larger field with no line to trace has no shaft
    relative_threshold: float = 0.3  # of the field's highest intensity, over which a pixel may be shaft
    min_threshold_snr: float = 1.5  # that threshold, in σ of a pixel's noise
    min_length: float = 1.8 * MICRON  # longer than any head is wide
    min_elongation: float = 1.4  # σ along the fragment over σ across it


PARAMETERS = Parameters()


def find_fragment(plane: Plane) -> Array | None:
    """Find the longest bright, elongated region of a small field.

    Parameters
    ----------
    plane : Plane
        A background-subtracted image on the working grid.

    Returns
    -------
    (n, 2) float64 array or None
        The region's centre line as (y, x) in grid pixels. None if the field is large or has no such region.
    """
    threshold = PARAMETERS.relative_threshold * plane.smoothed_signal.max()
    if max(plane.smoothed_signal.shape) > PARAMETERS.max_field_side or not plane.observed.any():
        return None
    # `plane.noise` needs an empty background, which a crop may lack.
    if threshold < PARAMETERS.min_threshold_snr * np.std((plane.signal - plane.smoothed_signal)[plane.observed]):
        return None
    regions, region_count = ndimage.label(plane.smoothed_signal > threshold)
    lines = [
        _fit_centre_line(np.argwhere(regions == label), plane.smoothed_signal) for label in range(1, region_count + 1)
    ]
    return max((line for line in lines if line is not None), key=len, default=None)


def _fit_centre_line(pixels: Array, intensity: Array) -> Array | None:
    """Fit a parabola about the region's principal axis. Return None if the region is short or round."""
    if len(pixels) < PARAMETERS.min_length:
        return None
    weights = intensity[*pixels.T].astype(float)
    centre = np.average(pixels, axis=0, weights=weights)
    variances, axes = np.linalg.eigh(np.cov(pixels.T, aweights=weights))
    transverse, longitudinal = ((pixels - centre) @ axes).T
    if np.ptp(longitudinal) < PARAMETERS.min_length or variances[1] < PARAMETERS.min_elongation**2 * variances[0]:
        return None
    steps = np.arange(longitudinal.min(), longitudinal.max(), STEP_LENGTH)
    offsets = np.polynomial.Polynomial.fit(longitudinal, transverse, 2, w=weights)(steps)
    return np.asarray(centre + np.column_stack([offsets, steps]) @ axes.T)
