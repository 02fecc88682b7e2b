"""Detection of scan lines with no data: dropped by the scanner, saturated by a flash, or padded by an alignment."""

from typing import NamedTuple

import numpy as np

from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import select_quantile


class Parameters(NamedTuple):
    """Fixed parameters of the detection of missing scan lines."""

    min_flash_length_um: float = 4.0  # along a scan line: longer than any head
    flash_step_fraction: float = 0.5  # of the maximum: the line beside a saturated dendrite is brighter, due to blur
    max_pixel_size_um: float = 0.25  # in larger pixels a dendrite's edge is a step, so only constant lines are missing
    dark_sigmas: float = 5.0  # standard errors of a line's mean: a line this near the darkest line is a candidate
    dark_fraction: float = 0.12  # of the median line's intensity: an alternative tolerance for the same test
    blank_noise_ratio: float = 1.3  # maximum standard deviation of lines with no signal, relative to the noise
    ringing_line_count: int = 9  # compression blurs the edge of padding over one block
    min_step_ratio: float = 3.5  # increase over two lines that no PSF allows
    min_step_tolerances: float = 2.2  # height of a step, in multiples of the tolerance for dark lines
    plateau_fraction: float = 0.7  # of the following lines' intensity, which a step attains immediately


PARAMETERS = Parameters()


def find_saturated_rows(frame: Array, pixel_width: float) -> Array | None:
    """Find the scan lines that a flash saturated.

    Parameters
    ----------
    frame : (height, width) float32
        With a minimum of 0. May contain NaN.
    pixel_width : float
        In µm.

    Returns
    -------
    (height,) bool or None
        True on those lines and their neighbours. None if that is no line or every line.
    """
    max_value = np.fmax.reduce(frame, axis=None)
    is_saturated = frame == max_value
    is_missing = np.zeros(len(frame), bool)
    is_long = np.count_nonzero(is_saturated, axis=1) >= min(
        max(PARAMETERS.min_flash_length_um / pixel_width, 16), frame.shape[1]
    )
    if not is_long.any():
        return None
    for start, stop in find_true_runs(is_long):
        adjacent_rows = [row for row in (start - 1, stop) if 0 <= row < len(frame)]
        steps = [
            np.median(frame[row, is_saturated[min(max(row, start), stop - 1)]])
            < PARAMETERS.flash_step_fraction * max_value
            for row in adjacent_rows
        ]
        if any(steps):
            is_missing[max(start - 1, 0) : stop + 1] = True
    return is_missing if is_missing.any() and not is_missing.all() else None


def find_observed_pixels(frame: Array, pixel_size: float) -> Array:
    """Find the pixels that contain data.

    Parameters
    ----------
    frame : (height, width) float32
        In image pixels.
    pixel_size : float
        In µm.

    Returns
    -------
    (height, width) bool
        False on non-finite pixels, dropped rows and padding, and everywhere in a constant frame.
    """
    finite = np.isfinite(frame)
    if not finite.all():
        frame = np.where(finite, frame, np.median(frame[finite]) if finite.any() else np.float32(0))
    if frame.min() == frame.max():
        return np.zeros(frame.shape, bool)
    if pixel_size > PARAMETERS.max_pixel_size_um:
        return np.asarray(finite & (np.ptp(frame, axis=1) > 0)[:, None] & (np.ptp(frame, axis=0) > 0))
    observed_rows = ~_find_missing_lines(frame, padding_only=False)
    if not observed_rows.any():
        return np.zeros(frame.shape, bool)
    observed_columns = ~_find_missing_lines(
        (frame if observed_rows.all() else frame[observed_rows]).T, padding_only=True
    )
    return (
        finite
        if observed_rows.all() and observed_columns.all()
        else np.asarray(finite & observed_rows[:, None] & observed_columns)
    )


def _find_missing_lines(lines: Array, padding_only: bool) -> Array:
    """Flag each run of dark lines that has no signal and ends in a step sharper than any PSF allows."""
    intensity = lines.sum(1).astype(float) / lines.shape[1]
    darkest_index = int(intensity.argmin())
    intensity -= intensity[darkest_index]
    noise = float(np.diff(lines[darkest_index]).std()) / np.sqrt(2)
    tolerance = max(
        PARAMETERS.dark_sigmas * noise / np.sqrt(lines.shape[1]),
        PARAMETERS.dark_fraction * select_quantile(intensity, 0.5),
        1e-3 * float(intensity.max()),
    )
    is_missing = np.zeros(len(intensity), bool)
    for start, stop in find_true_runs(intensity <= tolerance):
        is_padding = any(np.ptp(lines[end]) == 0 for end in (0, len(intensity) - 1) if start <= end < stop)
        if padding_only and not is_padding:
            continue
        max_offset = PARAMETERS.ringing_line_count if is_padding else 1
        step_before, step_after = (
            _find_step_offset(side, tolerance, max_offset) for side in (intensity[:start][::-1], intensity[stop:])
        )
        if (step_before or step_after) and (
            is_padding or lines[start:stop].std() <= PARAMETERS.blank_noise_ratio * noise + tolerance
        ):
            is_missing[max(start - max(step_before, 1), 0) : stop + max(step_after, 1)] = True
    return is_missing


def find_true_runs(flags: Array) -> list[list[int]]:
    """Return [start, stop] of each run of True in the 1D array `flags`. `stop` is exclusive."""
    return list(np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist())


def _find_step_offset(profile: Array, tolerance: float, max_offset: int) -> int:
    """Return the index at which `profile` steps to a plateau, or 0 if it only increases gradually."""
    for offset in range(1, min(max_offset + 1, len(profile) - 3)):
        level = profile[offset]
        previous_level = profile[offset - 2] if offset > 1 else 0
        plateau = PARAMETERS.plateau_fraction * profile[offset + 1 : offset + 4].mean()
        if level > max(PARAMETERS.min_step_ratio * previous_level, PARAMETERS.min_step_tolerances * tolerance, plateau):
            return offset
    return 0
