"""Fits a `Tube` along a traced line by iteratively reweighted least squares, treating the spines as outliers.

The profile is non-parametric, so it adapts to the real blur and to saturation. Spines only add intensity, and mostly
on one side, so pixels that are brighter than the model are down-weighted.

The fit works on a strip: the image resampled along the line, (2 × HALF_WIDTH + 1, n) float32. Its indices are u across
the line and s along it, so that the inner loops are long.
"""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from spinetrace.core.dendrite.tube import HALF_WIDTH, Tube, interpolate_profile
from spinetrace.core.image.background import NoiseModel
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.blur import blur_image, get_gaussian_taps
from spinetrace.core.numerics.compiled import Array, jit_inline, jit_nogil, to_unsigned
from spinetrace.core.numerics.imaging import contains_point, sample_bilinear

# σ of the smoothing along the line, for each fitted quantity.
_BRIGHTNESS_SIGMA = 0.45 * MICRON
_CENTRE_SIGMA = 0.45 * MICRON
_WIDTH_SIGMA = 1.2 * MICRON
_REFIT_SMOOTHING_FACTOR = 2.2  # times those, for one frame's deviation from the template's tube
# The assumed model error in each iteration, as a fraction of the modelled intensity.
_TOLERANCES = np.array([0.2, 0.12, 0.072, 0.043, 0.035, 0.035], np.float32)
_OPENING_FOOTPRINT = (np.arange(37)[None] % 3 == 0).view(np.uint8)  # wider than any spine; sparse, for a smooth image
_MAX_SHIFT = 0.8 * MICRON  # of the centre in one fit
# The profile ends at zero, so that the rendered tube has no step at its border.
_PROFILE_TAPER = ((HALF_WIDTH - np.arange(HALF_WIDTH + 2, dtype=np.float32)) / (0.6 * MICRON)).clip(0, 1)
_HISTOGRAM_BINS = 256  # for a median
_AXIS_RADIUS = 0.3 * MICRON  # pixels this near to the centre line keep some weight, however bright they are


class ResidualImage(NamedTuple):
    """The image that a tube is fitted to. The arrays are (height, width) float32 on the working grid.

    Attributes
    ----------
    signal : array
        Intensity, less the background and the tubes that are already fitted.
    observed : array
        1 where there are data, and 0 at missing pixels.
    clearance : array
        Signed distance to the edge of the tubes that are already fitted, in grid pixels.
    noise : NoiseModel
    """

    signal: Array
    observed: Array
    clearance: Array
    noise: NoiseModel


def fit_tube(residual: ResidualImage, exclusion_radius: float, points: Array) -> Tube:
    """Fit a new tube along an approximate centre line.

    Parameters
    ----------
    residual : ResidualImage
    exclusion_radius : float
        Pixels within this many grid pixels of an earlier tube are ignored.
    points : (n, 2) float array
        (y, x) in grid pixels, in order along the shaft, at any spacing.

    Returns
    -------
    Tube
    """
    # One fit cannot remove all the jitter of a traced line, so a second one starts from the first one's line.
    for iteration_count in (3, 6):
        line = _resample_line(points)
        ones = np.ones(len(line), np.float32)
        initial = Tube(line, ones, ones, ones, ones, exclusion_radius)
        tube = _refine_tube(residual, initial, _TOLERANCES[:iteration_count], 1.0)
        points = tube.line
    return tube


def refit_tube(residual: ResidualImage, template_tube: Tube) -> Tube:
    """Adjust a template's tube to one frame, allowing only smooth changes of position, width and brightness.

    Parameters
    ----------
    residual : ResidualImage
    template_tube : Tube
        With its centre line already warped to the frame.

    Returns
    -------
    Tube
        Its points correspond to those of `template_tube`.
    """
    return _refine_tube(residual, template_tube, _TOLERANCES[[1, 2, 4]], _REFIT_SMOOTHING_FACTOR)


def _refine_tube(residual: ResidualImage, initial: Tube, tolerances: Array, smoothing_factor: float) -> Tube:
    """Fit the strip along `initial`, with one iteration for each of `tolerances`."""
    normals, strip, observed = _extract_strip(
        residual.signal, residual.observed, residual.clearance, initial.exclusion_radius, initial.line
    )
    centre, brightness, width, profile = _fit_strip(
        strip, observed, residual.noise, initial, tolerances, smoothing_factor
    )
    line = initial.line + centre[:, None] * normals
    observed_fraction = observed[HALF_WIDTH - 3 : HALF_WIDTH + 4].mean(0)
    return Tube(line, brightness, width, profile, observed_fraction, initial.exclusion_radius)


def _resample_line(points: Array) -> Array:
    """Return a smoothed copy of a polyline with one point per grid pixel."""
    arc_lengths = np.r_[0, np.hypot(*np.diff(points, axis=0).T).cumsum()]
    uniform_lengths = np.linspace(0, arc_lengths[-1], max(round(arc_lengths[-1]), 2) + 1)
    line = np.column_stack([np.interp(uniform_lengths, arc_lengths, coordinates) for coordinates in points.T])
    # Odd reflection at each end keeps the smoothing from shortening the line.
    margin = round(2.5 * MICRON)
    line = np.pad(line, ((margin, margin), (0, 0)), "reflect", reflect_type="odd")
    return np.asarray(ndimage.gaussian_filter1d(line, 0.8 * MICRON, axis=0, truncate=3)[margin:-margin])


@jit_nogil
def _extract_strip(
    signal: Array, observed: Array, clearance: Array, exclusion_radius: float, line: Array
) -> tuple[Array, Array, Array]:
    """Return the line's unit normals (n, 2), the strip of `signal`, and a strip that is 1 at the pixels to fit."""
    normals = np.empty(line.shape)
    strip = np.empty((2 * HALF_WIDTH + 1, len(line)), np.float32)
    mask = np.empty(strip.shape, np.float32)
    for s in range(len(line)):
        before = max(s - 4, 0)
        after = min(s + 4, len(line) - 1)
        dy, dx = line[after, 0] - line[before, 0], line[after, 1] - line[before, 1]
        length = max(math.hypot(dy, dx), 1e-9)
        normals[s, 0], normals[s, 1] = dx / length, -dy / length
        for u in range(2 * HALF_WIDTH + 1):
            y, x = line[s, 0] + (u - HALF_WIDTH) * normals[s, 0], line[s, 1] + (u - HALF_WIDTH) * normals[s, 1]
            strip[u, s] = sample_bilinear(signal, y, x)
            mask[u, s] = (
                contains_point(signal, y, x)
                & (sample_bilinear(observed, y, x) > 0.99)
                & (sample_bilinear(clearance, y, x) > exclusion_radius)
            )
    return normals, strip, mask


def _smooth_ratio(values: Array, information: Array, sigma: float, baseline: Array) -> Array:
    """Return `baseline` times a Gaussian mean of `values / baseline`, weighted by `information`. All are (n,).

    Where there is little information, a mean over 4 × `sigma` takes over, and then the mean of the whole line.
    """
    smoothed = np.empty_like(baseline)
    buffers = np.empty((2, len(values)), np.float32)
    _convolve_ratio(values, information, baseline, _build_line_taps(sigma), buffers, smoothed)
    return smoothed


@cache
def _build_line_taps(sigma: float) -> Array:
    """Return the taps of the two means of `_smooth_ratio`."""
    narrow, wide = get_gaussian_taps(sigma), get_gaussian_taps(4 * sigma)
    return np.asarray(np.pad(narrow, (len(wide) - len(narrow)) // 2) + 0.05 * wide)


@jit_nogil
def _convolve_ratio(
    values: Array, information: Array, baseline: Array, taps: Array, buffers: Array, smoothed: Array
) -> None:
    """Fill `smoothed` for `_smooth_ratio`. `buffers` holds the weighted deviations from the mean, and the weights."""
    length = len(values)
    mean_weight = 1e-300
    mean_ratio = 0.0
    for s in range(length):
        weight = information[s] * np.float64(baseline[s]) ** 2 / length
        mean_weight += weight
        mean_ratio += weight * values[s] / baseline[s]
    mean_ratio /= mean_weight
    for s in range(length):
        weight = information[s] * np.float64(baseline[s]) ** 2 / mean_weight
        buffers[0, s] = (values[s] / baseline[s] - mean_ratio) * weight
        buffers[1, s] = weight
    radius = len(taps) // 2
    for s in range(length):
        deviation_sum = weight_sum = np.float32(0)
        first = max(s - radius, 0)
        for step in range(min(s + radius + 1, length) - first):
            tap = taps[to_unsigned(first + step - s + radius)]
            deviation_sum += tap * buffers[0, to_unsigned(first + step)]
            weight_sum += tap * buffers[1, to_unsigned(first + step)]
        smoothed[s] = baseline[s] * (mean_ratio + deviation_sum / (weight_sum + 1e-9))


@jit_nogil
def _estimate_initial_profile(smoothed: Array, observed: Array, brightness: Array) -> Array:
    """Return the median profile along the strip, from the darker side, which is less likely to have a spine."""
    profile = np.zeros(HALF_WIDTH + 2, np.float32)
    upper_bound = 1.0
    for distance in range(HALF_WIDTH + 1):
        histogram = np.zeros(_HISTOGRAM_BINS + 1, np.int64)
        total_count = 0
        for s in range(len(brightness)):
            left = smoothed[HALF_WIDTH - distance, s] if observed[HALF_WIDTH - distance, s] else np.inf
            right = smoothed[HALF_WIDTH + distance, s] if observed[HALF_WIDTH + distance, s] else np.inf
            darker = min(left, right)
            if darker < np.inf:
                histogram[int(min(max(darker / brightness[s], 0.0), 1.0) * _HISTOGRAM_BINS + 0.5)] += 1
                total_count += 1
        median_bin = 0
        cumulative_count = histogram[0]
        while 2 * cumulative_count <= total_count and median_bin < _HISTOGRAM_BINS:
            median_bin += 1
            cumulative_count += histogram[median_bin]
        upper_bound = min(upper_bound, median_bin / _HISTOGRAM_BINS)  # the profile must not increase
        profile[distance] = upper_bound
        profile[distance + 1] = upper_bound
    return profile


@jit_nogil
def _evaluate_profile(centre: Array, width: Array, profile: Array) -> tuple[Array, Array, Array]:
    """Return three strips: the offset from `centre` divided by `width`, and the profile's value and slope there."""
    shape = 2 * HALF_WIDTH + 1, len(centre)
    offset = np.empty(shape, np.float32)
    value = np.empty(shape, np.float32)
    slope = np.empty(shape, np.float32)
    for u in range(shape[0]):
        for s in range(shape[1]):
            offset[u, s] = (np.float32(u - HALF_WIDTH) - centre[s]) / width[s]
        for s in range(shape[1]):
            value[u, s], slope[u, s] = interpolate_profile(profile, abs(offset[u, s]))
    return offset, value, slope


@jit_nogil
def _compute_symmetric_core(smoothed: Array, centre: Array) -> Array:
    """Return the strip of intensity that falls symmetrically from `centre`. However bright, it is shaft, not spine."""
    core = np.zeros(smoothed.shape, np.float32)
    for s in range(len(centre)):
        axis = HALF_WIDTH + centre[s]
        peak = sample_bilinear(smoothed, axis, float(s))
        minimum = peak
        for distance in range(HALF_WIDTH + 1):
            minimum = min(
                min(minimum, sample_bilinear(smoothed, axis - distance, float(s))),
                sample_bilinear(smoothed, axis + distance, float(s)),
            )
            if not minimum > 0.55 * peak:
                break
            core[max(round(axis) - distance, 0), s] = minimum
            core[min(round(axis) + distance, 2 * HALF_WIDTH), s] = minimum
    return core


@jit_nogil
def _compute_excess(
    strip: Array,
    core: Array,
    observed: Array,
    brightness: Array,
    value: Array,
    dark_variance: np.float32,
    gain: np.float32,
    tolerance: np.float32,
) -> tuple[Array, Array]:
    """Return each pixel's excess over the model in standard deviations, and its inverse variance."""
    excess = np.empty(strip.shape, np.float32)
    weights = np.empty(strip.shape, np.float32)
    for u in range(strip.shape[0]):
        for s in range(strip.shape[1]):
            model = brightness[s] * value[u, s]
            noise_variance = dark_variance + gain * model
            model_variance = (tolerance * (model + np.float32(0.3) * brightness[s])) ** 2
            sigma = np.sqrt(noise_variance / np.float32(8) + model_variance)
            excess[u, s] = observed[u, s] * (strip[u, s] - max(model, core[u, s])) / sigma
            weights[u, s] = observed[u, s] / (noise_variance + np.float32(4) * model_variance)
    return excess, weights


def _fit_strip(
    strip: Array, observed: Array, noise: NoiseModel, initial: Tube, tolerances: Array, smoothing_factor: float
) -> tuple[Array, Array, Array, Array]:
    """Return the centre offset (n,), brightness (n,), width (n,) and profile that fit a strip.

    Each iteration takes a damped, diagonal Gauss-Newton step, and then smooths the result along the line.
    """
    dark_variance, gain = np.array(noise, np.float32)
    smoothed = blur_image(strip, 0.7)
    width = initial.width
    centre = np.zeros_like(width)
    ones = np.ones_like(width)
    min_brightness = 1e-3 * math.sqrt(dark_variance)
    brightness = _smooth_ratio(strip[HALF_WIDTH], observed[HALF_WIDTH], 1.0 * MICRON, initial.brightness)
    brightness = np.maximum(brightness, min_brightness)
    profile = _estimate_initial_profile(smoothed, observed, brightness)
    for tolerance in tolerances:
        offset, value, slope = _evaluate_profile(centre, width, profile)
        core = _compute_symmetric_core(smoothed, centre)
        excess, weights = _compute_excess(strip, core, observed, brightness, value, dark_variance, gain, tolerance)
        excess = blur_image(excess, 0.13 * MICRON)
        if tolerance > 0.1:  # only in the early iterations: later, it would absorb rows of spines into the shaft
            # An excess that is longer than any spine is model error.
            eroded = cv2.erode(excess, _OPENING_FOOTPRINT, borderType=cv2.BORDER_REPLICATE)
            excess -= np.maximum(cv2.dilate(eroded, _OPENING_FOOTPRINT), 0)

        # For the brightness, the centre and the width: the gradients, and then the information.
        sums = np.zeros((6, len(centre)), np.float32)
        profile_sums = np.zeros((2, HALF_WIDTH + 3))
        _add_moments(strip, excess, weights, brightness, width, offset, value, slope, sums, profile_sums)
        brightness_step, centre_step, width_step = sums[:3] / (sums[3:] + 1e-30)
        brightness = brightness + 0.8 * brightness_step
        centre = centre + centre_step.clip(-2, 2)
        width = width + 0.7 * width_step.clip(-0.3, 0.3)
        brightness = _smooth_ratio(brightness, sums[3], smoothing_factor * _BRIGHTNESS_SIGMA, initial.brightness)
        centre = _smooth_ratio(centre, sums[4], smoothing_factor * _CENTRE_SIGMA, ones).clip(-_MAX_SHIFT, _MAX_SHIFT)
        width = _smooth_ratio(width, sums[5], smoothing_factor * _WIDTH_SIGMA, initial.width).clip(0.5, 2)
        profile_step = 0.6 * profile_sums[0, :-2] / (profile_sums[1, :-2] + 1e-30)
        profile[:-1] = np.minimum.accumulate(np.maximum(profile[:-1] + profile_step, 0))  # it must not increase
        profile[-1] = profile[-2]
        peak = max(profile[0], 1e-3)
        profile /= peak
        brightness = np.maximum(brightness * peak, min_brightness)
    return centre, brightness, width, profile * _PROFILE_TAPER


@jit_nogil
def _add_moments(
    strip: Array,
    excess: Array,
    weights: Array,
    brightness: Array,
    width: Array,
    offset: Array,
    value: Array,
    slope: Array,
    sums: Array,
    profile_sums: Array,
) -> None:
    """Add each pixel to the Gauss-Newton sums, with less weight where it is significantly brighter than the model.

    `weights` and `excess` are overwritten with the robust weights and the residuals.
    """
    zero, one = np.float32(0), np.float32(1)
    for u in range(strip.shape[0]):
        for s in range(strip.shape[1]):
            min_weight = np.float32(0.5) * (one - (offset[u, s] / np.float32(_AXIS_RADIUS)) ** 2)
            weights[u, s] *= max(one / (one + max(excess[u, s], zero) ** 4), min_weight)
        for s in range(strip.shape[1]):
            excess[u, s] = strip[u, s] - brightness[s] * value[u, s]
        for s in range(strip.shape[1]):
            sums[0, s] += weights[u, s] * value[u, s] * excess[u, s]
            sums[3, s] += weights[u, s] * value[u, s] * value[u, s]
        for s in range(strip.shape[1]):  # `slope` becomes the model's derivative with respect to the centre
            slope[u, s] *= brightness[s] / width[s] * (one if offset[u, s] < 0 else -one)
        for s in range(strip.shape[1]):
            gradient = weights[u, s] * slope[u, s] * excess[u, s]
            information = weights[u, s] * slope[u, s] * slope[u, s]
            sums[1, s] += gradient
            sums[2, s] += gradient * offset[u, s]
            sums[4, s] += information
            sums[5, s] += information * offset[u, s] * offset[u, s]
        _add_profile_moments(profile_sums, offset[u], weights[u], excess[u], brightness)


@jit_inline
def _add_profile_moments(sums: Array, offset: Array, weights: Array, residual: Array, brightness: Array) -> None:
    """Add each pixel of one row of the strip to the gradient and information of the two profile knots around it."""
    gradient = information = next_gradient = next_information = np.float32(0)
    knot = -1
    for s in range(len(offset) + 1):
        distance = abs(offset[s]) if s < len(offset) else np.float32(-2)  # the sentinel flushes the last sums
        if int(distance) != knot:  # rare, so the running sums stay in registers
            if 0 <= knot <= HALF_WIDTH:
                sums[0, knot] = sums[0, knot] + gradient - next_gradient
                sums[0, knot + 1] = sums[0, knot + 1] + next_gradient
                sums[1, knot] += information - next_information
                sums[1, knot + 1] += next_information
            if s == len(offset):
                return
            knot = int(distance)
            gradient = np.float32(0)
            information = next_gradient = next_information = gradient
        fraction = distance - np.float32(knot)
        weight = weights[s] * brightness[s]
        gradient = gradient + weight * residual[s]
        next_gradient = next_gradient + fraction * weight * residual[s]
        information = information + weight * brightness[s]
        next_information = next_information + fraction * weight * brightness[s]
