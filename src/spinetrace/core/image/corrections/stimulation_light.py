"""Scan lines that stimulation light reached. It switches on and off between two lines, faster than the PSF allows."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Fixed parameters of the detection of stimulation light."""

    segment_length_um: float = 1.5  # lines are averaged in segments of about the size of a spine
    min_segment_length_px: int = 8
    max_segment_count: int = 24  # per line: limits the time
    window_segment_count: int = 4  # the shortest part of a line that is tested: longer than any spine
    min_psf_sigma_um: float = 0.14  # of the sharpest two-photon microscope
    min_step_fraction: float = 0.15  # of the local intensity: allows for motion and laser noise between lines
    min_peak_fraction: float = 0.03  # of the frame's peak intensity: weaker light changes volumes by a few percent
    min_step_sigmas: float = 8.0  # standard errors of a step along its line
    min_uniformity: float = 0.5  # ratio of the 20th to the 80th percentile of a step along its line
    border_line_count: int = 3  # a single step this near the border is taken for thin padding
    side_lobe_ratio: float = 1.5  # a step's response on adjacent lines is half of its own


PARAMETERS = Parameters()
_STEP_KERNEL = np.array([0.5, -1.5, 1.5, -0.5], np.float32)  # responds with 1 to a unit step, and 0 to a parabola
_GAUSSIAN_STEP_RESPONSE = 0.69  # the largest response to a Gaussian line of height 1, times σ³


def find_lit_rows(planes: Array, pixel_sizes_um: tuple[float, float]) -> Array:
    """Find the scan lines whose background rises in a step, along the whole line or a part of it.

    Parameters
    ----------
    planes : (slices, height, width) float32
        One frame. Missing pixels are NaN.
    pixel_sizes_um : (float, float)
        Height and width.

    Returns
    -------
    (slices, height) bool
        True on those lines and their neighbours, in which the light may have begun or ended.
    """
    slice_count, height, width = planes.shape
    is_lit = np.zeros((slice_count, height), bool)
    segment_length = max(
        round(PARAMETERS.segment_length_um / pixel_sizes_um[1]),
        PARAMETERS.min_segment_length_px,
        width // PARAMETERS.max_segment_count,
    )
    segment_length = min(segment_length, width // PARAMETERS.window_segment_count)
    if segment_length < PARAMETERS.min_segment_length_px:
        return is_lit
    segment_count = width // segment_length
    segments = planes[..., : segment_count * segment_length].reshape(slice_count, height, segment_count, -1)
    means = np.einsum("zysx->zys", segments) / segment_length
    if not (is_finite := np.isfinite(means)).any():
        return is_lit
    low, high = np.quantile(means[is_finite], [0.25, 0.999])
    min_step = PARAMETERS.min_peak_fraction * (high - low)
    psf_sigma_px = PARAMETERS.min_psf_sigma_um / pixel_sizes_um[0]
    step_fraction = max(_GAUSSIAN_STEP_RESPONSE / psf_sigma_px**3, PARAMETERS.min_step_fraction)
    last_start = segment_count - PARAMETERS.window_segment_count
    starts = {*range(0, last_start, 2), last_start}
    windows = [(0, segment_count), *((start, start + PARAMETERS.window_segment_count) for start in sorted(starts))]
    # The darker half of the segments is background, unless a dendrite runs along the line.
    levels = np.array([np.sort(means[..., start:stop])[..., : (stop - start) // 2].mean(2) for start, stop in windows])
    steps = _find_steps(levels, step_fraction, min_step)
    for index in np.flatnonzero(steps.any((1, 2))):
        start, stop = windows[index]
        for z, row in _select_uniform_steps(segments[:, :, start:stop], steps[index]):
            is_lit[z, _find_band(levels[index, z], steps[index, z], row, is_whole_line=index == 0)] = True
    return np.asarray(ndimage.binary_dilation(is_lit, np.ones((1, 3), bool))) if is_lit.any() else is_lit


def _find_steps(levels: Array, step_fraction: float, min_step: float) -> Array:
    """Return the signed step into each row of (..., height) `levels`, or 0 where an object could explain it."""
    steps = np.nan_to_num(ndimage.correlate1d(levels, _STEP_KERNEL, mode="nearest"))
    levels = np.nan_to_num(levels, nan=np.fmin.reduce(levels, axis=None))
    local_intensity = ndimage.maximum_filter1d(levels, 6) - np.quantile(levels, 0.25, axis=-1, keepdims=True)
    sizes = np.abs(steps)
    is_step = sizes > np.maximum(step_fraction * local_intensity, min_step)
    is_step &= PARAMETERS.side_lobe_ratio * sizes > ndimage.maximum_filter1d(sizes, 3)
    is_step[..., 0] = False
    return np.asarray(steps * is_step)


def _select_uniform_steps(segments: Array, steps: Array) -> list[tuple[int, int]]:
    """Set to 0 each of `steps` that is not significant and uniform along its line. Return the others' indices."""
    slices, rows = np.nonzero(steps)
    adjacent_rows = (rows + np.arange(-2, 2)[:, None]).clip(0, segments.shape[1] - 1)
    responses = np.nan_to_num(np.tensordot(_STEP_KERNEL, segments[slices, adjacent_rows], 1))
    responses *= np.sign(steps[slices, rows, None, None])
    lower, median, upper = np.quantile(responses.mean(2), [0.2, 0.5, 0.8], axis=1)
    standard_error = np.sqrt(responses.var(2).mean(1) / responses[0].size)
    is_uniform = (median > PARAMETERS.min_step_sigmas * standard_error) & (lower > PARAMETERS.min_uniformity * upper)
    steps[slices[~is_uniform], rows[~is_uniform]] = 0
    return list(zip(slices[is_uniform].tolist(), rows[is_uniform].tolist(), strict=True))


def _find_band(levels: Array, steps: Array, step_row: int, *, is_whole_line: bool) -> list[int]:
    """Return the rows on the bright side of a step, up to the opposite step or the return to the background."""
    is_rising = steps[step_row] > 0
    # A line that alternates with dark lines responds with twice its height.
    threshold = np.nanquantile(levels, 0.25) + abs(steps[step_row]) / 3
    band: list[int] = []
    for row in range(step_row, len(levels)) if is_rising else range(step_row - 1, -1, -1):
        if not levels[row] > threshold:
            break
        band.append(row)
        if (steps[row + 1 : row + 2] < 0).any() if is_rising else steps[row] > 0:
            return band
    # A single step may also be a dendrite that dropped lines, padding or a sudden movement cut off.
    is_interior = PARAMETERS.border_line_count < step_row < len(levels) - PARAMETERS.border_line_count
    return band if is_whole_line and is_interior and 2 * len(band) < len(levels) else []
