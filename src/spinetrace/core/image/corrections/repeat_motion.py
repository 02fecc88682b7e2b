"""Motion between the repeated scans of one slice, which are averaged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spinetrace.core.image.corrections.translation import PlaneRegistration, Translation, translate_plane
from spinetrace.core.numerics.compiled import Array

RepeatShifts = tuple[tuple[int, int] | None, ...]
"""For each repeat, its displacement (y, x) in pixels, or None if it is left out."""


class Parameters(NamedTuple):
    """Fixed parameters of the registration of repeats."""

    min_shift_um: float = 0.15  # less blurs the mean by under the σ of the PSF
    min_shift_sigmas: float = 5.0
    min_typical_correlation: float = 0.4  # of the median repeat with the others, for any to be tested as an outlier
    max_residual_ratio: float = 2.0  # 1 − correlation, relative to the median repeat's,
    residual_margin: float = 0.05  # plus this margin
    min_amplitude_ratio: float = 0.7  # of the structure in common with the others, relative to the median repeat's


PARAMETERS = Parameters()


def estimate_repeat_shifts(repeats: Sequence[Array], pixel_sizes_um: tuple[float, float]) -> RepeatShifts | None:
    """Register the repeats of a slice, and find those that left the focal plane, as in a breath.

    Parameters
    ----------
    repeats : sequence of (height, width) float32
        Two or more.
    pixel_sizes_um : (float, float)
        Height and width.

    Returns
    -------
    RepeatShifts or None
        None if there is no clear evidence of motion.
    """
    registration = PlaneRegistration(repeats[0].shape, pixel_sizes_um)
    filtered = np.array([registration.filter_plane(repeat) for repeat in repeats])
    # The most typical repeat is the reference, since their mean is blurred by the motion.
    reference = filtered[np.tensordot(filtered, np.median(filtered, axis=0), 2).argmax()]
    translations = [registration.register_pair(reference, image) for image in filtered]
    shifts_px = np.zeros((len(repeats), 2), int)
    if any(map(_is_significant, translations)):
        shifts_um = np.array([translation.shift_um if translation else (0, 0) for translation in translations])
        shifts_px = np.round((shifts_um - np.median(shifts_um, axis=0)) / pixel_sizes_um).astype(int)
        aligned = (translate_plane(repeat, -shift, np.nan) for repeat, shift in zip(repeats, shifts_px, strict=True))
        filtered = np.array([registration.filter_plane(repeat) for repeat in aligned])
    is_outlier = _find_outliers(filtered.reshape(len(repeats), -1))
    if not (is_outlier.any() or shifts_px.any()):
        return None
    return tuple(
        None if is_left_out else (y, x) for (y, x), is_left_out in zip(shifts_px.tolist(), is_outlier, strict=True)
    )


def average_repeats(repeats: Sequence[Array], shifts: RepeatShifts) -> Array:
    """Return the (height, width) float32 mean of the registered repeats. NaN where none covers a pixel.

    Parameters
    ----------
    repeats : sequence of (height, width) float32
    shifts : RepeatShifts
        From `estimate_repeat_shifts`.
    """
    total = np.zeros(repeats[0].shape, np.float32)
    count = np.zeros_like(total)
    for repeat, shift in zip(repeats, shifts, strict=False):
        if shift is not None:
            aligned = translate_plane(repeat, -np.array(shift), np.nan)
            total += np.nan_to_num(aligned)
            count += np.isfinite(aligned)
    return total / np.where(count > 0, count, np.float32(np.nan))


def _is_significant(translation: Translation | None) -> bool:
    if translation is None:
        return False
    standard_errors = np.sqrt(np.diag(translation.covariance_um2))
    thresholds = np.maximum(PARAMETERS.min_shift_um, PARAMETERS.min_shift_sigmas * standard_errors)
    return bool((np.abs(translation.shift_um) > thresholds).any())


def _find_outliers(images: Array) -> Array:
    """Flag the rows of (repeats, pixels) `images` that resemble the sum of the others far less than the rest do."""
    others = images.sum(0) - images
    amplitudes = np.vecdot(images, others) / (np.linalg.norm(others, axis=1) + 1e-20)
    correlations = amplitudes / (np.linalg.norm(images, axis=1) + 1e-20)
    typical_correlation = np.median(correlations)
    if len(images) < 3 or typical_correlation < PARAMETERS.min_typical_correlation:
        return np.zeros(len(images), bool)
    max_residual = PARAMETERS.max_residual_ratio * (1 - typical_correlation) + PARAMETERS.residual_margin
    is_faint = amplitudes < PARAMETERS.min_amplitude_ratio * np.median(amplitudes)
    return np.asarray((1 - correlations > max_residual) | is_faint)
