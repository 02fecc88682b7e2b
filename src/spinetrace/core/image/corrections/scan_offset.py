"""The offset between the even and the odd lines of a bidirectional scan."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Fixed parameters of the estimation of the scan offset."""

    smoothing_sigma_um: float = 0.1  # along a line: suppresses noise, and is narrower than the PSF
    max_offset_px: int = 32
    min_offset_px: float = 0.75  # a smaller offset adds under 0.15 px² to the variance of the PSF
    max_pixel_count: int = 60_000  # of the lines that are used from one frame: limits the time
    min_line_count: int = 16  # fewer lines give no reliable standard error
    min_gain_sigmas: float = 4.0  # standard errors by which the peak exceeds the correlation at no offset
    min_override_sigmas: float = 3.0  # the same for a default that is not 0, which other frames gave


PARAMETERS = Parameters()


def correlate_lines(planes: Array, pixel_width_um: float) -> Array:
    """Cross-correlate the gradients of the brightest odd lines with those of their two neighbours.

    A sloping edge is displaced in opposite directions in the two neighbours, so it does not bias the peak.

    Parameters
    ----------
    planes : (slices, height, width) float32
        One frame. Missing pixels are NaN.
    pixel_width_um : float

    Returns
    -------
    (lines, lags) float32
        The central column is a lag of 0.
    """
    height, width = planes.shape[1:]
    max_lag = min(PARAMETERS.max_offset_px, width // 4)
    odd_lines = planes[:, 1 : height - 1 : 2]
    contrast = np.fmax.reduce(odd_lines, axis=2) - np.fmin.reduce(odd_lines, axis=2)
    line_count = max(PARAMETERS.max_pixel_count // (3 * width), 4 * PARAMETERS.min_line_count)
    slices, half_rows = np.unravel_index(np.argsort(-contrast, axis=None, kind="stable")[:line_count], contrast.shape)
    lines = planes[slices, 2 * half_rows + np.arange(3)[:, None]]
    gradients = np.nan_to_num(np.diff([lines[1], lines[0] + lines[2]]), posinf=0, neginf=0).reshape(-1, width - 1)
    sigma_px = max(PARAMETERS.smoothing_sigma_um / pixel_width_um, 1.0)
    gradients = cv2.GaussianBlur(gradients, (0, 1), sigma_px, borderType=cv2.BORDER_CONSTANT)
    length = fft.next_fast_len(width + max_lag, real=True)
    odd_spectra, even_spectra = np.split(fft.rfft(gradients, length), 2)
    return np.asarray(fft.irfft(odd_spectra * even_spectra.conj(), length)[:, np.arange(-max_lag, max_lag + 1)])


def estimate_offset(correlations: Array, default_px: float = 0.0) -> float:
    """Locate the peak of the summed correlations by a parabola, if it is clearly higher than that at a default.

    Parameters
    ----------
    correlations : (lines, lags) float
        From `correlate_lines`, of one frame or of several.
    default_px : float
        The result if there is no clear evidence against it.

    Returns
    -------
    float
        The displacement of the odd lines from the even lines, in pixels to the right. 0 if it is too small to correct.
    """
    total = correlations.sum(0, dtype=float)
    peak = int(total.argmax())
    max_lag = len(total) // 2
    if len(correlations) < PARAMETERS.min_line_count or not 0 < peak < len(total) - 1:
        return default_px
    gains = correlations[:, peak].astype(float) - correlations[:, max_lag + round(default_px)]
    min_sigmas = PARAMETERS.min_override_sigmas if default_px else PARAMETERS.min_gain_sigmas
    if gains.sum() <= min_sigmas * np.linalg.norm(gains - gains.mean()):
        return default_px
    before, centre, after = total[peak - 1 : peak + 2].tolist()
    offset_px = peak - max_lag + (after - before) / (2 * (2 * centre - before - after))
    if abs(offset_px - default_px) < PARAMETERS.min_offset_px:
        return default_px
    return float(round(offset_px, 2)) if abs(offset_px) >= PARAMETERS.min_offset_px else 0.0


def split_offset(offset_px: float) -> tuple[int, int]:
    """Return the whole pixels by which the even and the odd lines move to the right to remove `offset_px`."""
    even_shift = int(round(offset_px) / 2)
    return even_shift, even_shift - round(offset_px)


def shift_alternate_lines(image: Array, offset_px: float, *, inverse: bool = False) -> Array:
    """Move the even and the odd lines towards each other, each by half of the rounded offset.

    Parameters
    ----------
    image : (height, width) array
        Intensities or labels. Not modified.
    offset_px : float
        The displacement of the odd lines from the even lines.
    inverse : bool
        Restore the offset instead.

    Returns
    -------
    (height, width) array
        Of the dtype of `image`. The end of a line that moved repeats its last pixel.
    """
    if not round(offset_px):
        return image
    shifted = np.empty_like(image)
    columns = np.arange(image.shape[1])
    for parity, shift in enumerate(split_offset(offset_px)):
        shifted[parity::2] = image[parity::2].take(columns + (shift if inverse else -shift), axis=1, mode="clip")
    return shifted
