"""Traces the centre line of a long bright structure (a dendrite, a branch or an axon) by beam search.

Positions are (y, x) in grid pixels. A heading is in radians, from the x axis towards the y axis.
"""

import math

import numpy as np
from scipy import ndimage

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array, jit, jit_nogil, to_unsigned
from spinetrace.core.numerics.imaging import contains_point, sample_bilinear

STEP_LENGTH = 0.3 * MICRON
"""Distance between the points of a traced line, in grid pixels."""

_BEAM_WIDTH = 40
_HEADING_CHANGES = np.array([-0.3, -0.1, 0.0, 0.1, 0.3])  # radians per step
_CHANGE_COS = np.cos(_HEADING_CHANGES)
_CHANGE_SIN = np.sin(_HEADING_CHANGES)
_CHANGE_WEIGHTS = np.exp(-9.0 * _HEADING_CHANGES**2)
_MIN_RELATIVE_WEIGHT = math.exp(-7)  # of the best path's weight
_HASH_SIZE = 1024  # 8 × 16 position bins × 8 heading bins
_MAX_DARK_STEPS = 8  # before a line has ended: longer than any head is wide
_DARK_FRACTION = 0.15  # of the line's recent brightness, below which a step is dark

# Columns of the array of paths. `_GAP_COUNT` counts the half steps since the line was last detected.
_Y, _X, _HEADING, _STEP_Y, _STEP_X, _WEIGHT, _GAP_COUNT = range(7)

_RIDGE_HEADINGS = np.pi * np.arange(16) / 16
_RIDGE_SIN = np.sin(_RIDGE_HEADINGS)
_RIDGE_COS = np.cos(_RIDGE_HEADINGS)
_FLANK_DISTANCE = 1.3 * MICRON
_MAX_FLANK_FRACTION = 0.65  # of the intensity on the line
_LOCAL_MEAN_SIGMA = 3.0 * MICRON  # along the line


@jit
def measure_ridge(image: Array, y: float, x: float, threshold: float) -> tuple[float, float]:
    """Find the straight 4 µm ridge through a point whose minimum intensity is highest.

    Parameters
    ----------
    image : (height, width) float32 array
        Smoothed intensity. Missing pixels are NaN.
    y, x : float
        Position in grid pixels.
    threshold : float
        Intensity that the whole ridge must exceed.

    Returns
    -------
    strength : float
        The minimum intensity along the ridge, or 0 if there is no ridge.
    heading : float
        Its direction in radians, or NaN if there is no ridge.
    """
    best_strength = threshold
    best_heading = math.nan
    centre = image[int(y), int(x)]
    if not centre > threshold:
        return 0.0, best_heading
    for direction in range(len(_RIDGE_HEADINGS)):
        heading = _RIDGE_HEADINGS[direction]
        dy, dx = _RIDGE_SIN[direction], _RIDGE_COS[direction]
        minimum = centre
        sample_count = 0
        for step in range(-7, 8):
            sample_y, sample_x = y + step * STEP_LENGTH * dy, x + step * STEP_LENGTH * dx
            if contains_point(image, sample_y, sample_x):
                row = min(int(sample_y + 0.5), image.shape[0] - 1)
                column = min(int(sample_x + 0.5), image.shape[1] - 1)
                value = image[row, column]
                if value == value:  # not NaN
                    minimum = min(minimum, value)
                    sample_count += 1
                    if minimum <= best_strength:
                        break
        if minimum > best_strength and sample_count >= 12:
            left_flank = sample_bilinear(image, y + _FLANK_DISTANCE * dx, x - _FLANK_DISTANCE * dy)
            right_flank = sample_bilinear(image, y - _FLANK_DISTANCE * dx, x + _FLANK_DISTANCE * dy)
            if not left_flank + right_flank > 1.2 * centre:  # negated, so that a missing flank passes
                best_strength = minimum
                best_heading = heading
    return (0.0 if math.isnan(best_heading) else best_strength), best_heading


@jit_nogil
def compute_ridge_strengths(image: Array, stride: int, threshold: float) -> Array:
    """Evaluate `measure_ridge` on a regular lattice.

    Parameters
    ----------
    image : (height, width) float32 array
        Smoothed intensity. Missing pixels are NaN.
    stride : int
        Spacing of the lattice, in grid pixels.
    threshold : float
        Weaker ridges give 0.

    Returns
    -------
    (ceil(height / stride), ceil(width / stride)) float32 array
    """
    strengths = np.zeros(((image.shape[0] - 1) // stride + 1, (image.shape[1] - 1) // stride + 1), np.float32)
    for row in range(strengths.shape[0]):
        for column in range(strengths.shape[1]):
            strengths[row, column] = measure_ridge(image, float(row * stride), float(column * stride), threshold)[0]
    return strengths


def trace_line(
    image: Array,
    clearance: Array,
    exclusion_radius: float,
    y: float,
    x: float,
    heading: float,
    brightness: float,
    threshold: float,
) -> Array:
    """Trace the ridge through a point in both directions.

    Parameters
    ----------
    image : (height, width) float32 array
        Smoothed intensity, with the earlier lines subtracted. Missing pixels are NaN.
    clearance : (height, width) float32 array
        Signed distance to the edge of the earlier lines, in grid pixels. The line ends where it meets one.
    exclusion_radius : float
        Within this distance of an earlier line, the intensity may come from that line's spines, and is ignored.
    y, x : float
        Starting position in grid pixels.
    heading : float
        Direction of the ridge there, in radians.
    brightness : float
        Intensity of the ridge there.
    threshold : float
        Intensity below which the line is not detected.

    Returns
    -------
    (n, 2) float64 array
        (y, x) in grid pixels, in order and `STEP_LENGTH` apart.
    """
    forward = _trace_one_direction(image, clearance, exclusion_radius, y, x, heading, brightness, threshold)
    backward = _trace_one_direction(image, clearance, exclusion_radius, y, x, heading + math.pi, brightness, threshold)
    return np.concatenate([backward[::-1], [[y, x]], forward])


def is_ridge(image: Array, points: Array, is_tested: Array) -> bool:
    """Test whether a line is continuous and brighter than its flanks, unlike diffuse background or a row of blobs.

    Parameters
    ----------
    image : (height, width) float32 array
        Smoothed intensity.
    points : (n, 2) float array
        From `trace_line`.
    is_tested : (n,) bool array
        The points to test. Over 65% of them must pass.
    """
    centre, left, right = _sample_cross_sections(image, points)
    # A dendrite that leaves the focal plane fades, so each point is compared with a local mean.
    intensity_sums, weight_sums = ndimage.gaussian_filter1d(
        [np.where(is_tested, centre, 0), is_tested * 1.0], _LOCAL_MEAN_SIGMA / STEP_LENGTH, mode="constant"
    )
    local_brightness = intensity_sums / (weight_sums + 1e-30)
    is_continuous = (0.3 * local_brightness < centre) & (centre < 2.5 * local_brightness)
    has_bright_flanks = left + right > 1.3 * centre
    return bool((is_continuous & ~has_bright_flanks)[is_tested].mean() > 0.65)


def has_dark_flanks(image: Array, points: Array, is_tested: Array) -> bool:
    """Test whether the intensity falls on both sides of a line. At the edge of diffuse background it falls on one.

    Parameters
    ----------
    image : (height, width) float32 array
        Smoothed intensity.
    points : (n, 2) float array
        From `trace_line`.
    is_tested : (n,) bool array
        The points to test. Over half of them must pass.
    """
    centre, left, right = _sample_cross_sections(image, points)
    has_bright_flank = np.fmax(left, right) > _MAX_FLANK_FRACTION * centre
    return bool((~has_bright_flank)[is_tested].mean() > 0.5)


def _sample_cross_sections(image: Array, points: Array) -> Array:
    """Return (3, n): `image` at `points` (n, 2), and `_FLANK_DISTANCE` to their left and right."""
    tangents = np.gradient(points, axis=0)
    offsets = _FLANK_DISTANCE * tangents[:, ::-1] * (1, -1) / np.hypot(*tangents.T)[:, None]
    positions = np.array([points, points + offsets, points - offsets]).transpose(2, 0, 1)
    return np.asarray(ndimage.map_coordinates(image, positions, order=1, mode="nearest"))


@jit_nogil
def _trace_one_direction(
    image: Array,
    clearance: Array,
    exclusion_radius: float,
    y: float,
    x: float,
    heading: float,
    brightness: float,
    threshold: float,
) -> Array:
    """Return the brightest smooth path (n, 2) from a point, by beam search. The arguments are those of `trace_line`.

    A path that turns into a bright spine head reaches background soon after, and is then pruned.
    """
    max_steps = int(1.5 * (image.shape[0] + image.shape[1]) / STEP_LENGTH) + 2 * _MAX_DARK_STEPS
    positions = np.empty((max_steps + 1, _BEAM_WIDTH, 2), np.float32)
    parents = np.empty((max_steps + 1, _BEAM_WIDTH), np.int32)
    paths = np.zeros((_BEAM_WIDTH, _GAP_COUNT + 1))  # the best path is first
    candidates = np.empty((_BEAM_WIDTH * len(_HEADING_CHANGES), _GAP_COUNT + 1))
    paths[0, _Y], paths[0, _X] = y, x
    paths[0, _HEADING] = heading
    paths[0, _WEIGHT] = 1.0
    paths[0, _STEP_Y], paths[0, _STEP_X] = STEP_LENGTH * math.sin(heading), STEP_LENGTH * math.cos(heading)
    weights = np.empty(len(candidates))
    hash_table = np.empty(_HASH_SIZE, np.int16)
    path_count = 1
    step_count = 0
    while step_count < max_steps and paths[0, _GAP_COUNT] < 2 * _MAX_DARK_STEPS:
        for candidate in range(path_count * len(_HEADING_CHANGES)):
            path = to_unsigned(candidate // len(_HEADING_CHANGES))
            change = to_unsigned(candidate % len(_HEADING_CHANGES))
            dy = paths[path, _STEP_Y] * _CHANGE_COS[change] + paths[path, _STEP_X] * _CHANGE_SIN[change]
            dx = paths[path, _STEP_X] * _CHANGE_COS[change] - paths[path, _STEP_Y] * _CHANGE_SIN[change]
            y, x = paths[path, _Y] + dy, paths[path, _X] + dx
            gap_count = paths[path, _GAP_COUNT]
            value = sample_bilinear(image, y, x)
            distance = sample_bilinear(clearance, y, x)
            # Where the intensity is unknown it gets a neutral value, so that the path continues straight.
            if value != value or not contains_point(image, y, x):
                value = 0.6 * brightness
                gap_count = gap_count + 1
            elif distance < exclusion_radius:
                value = 0.6 * brightness
                gap_count = gap_count + 2
            else:
                gap_count = gap_count + 2 if value < max(threshold, _DARK_FRACTION * brightness) else 0
            candidates[candidate, _Y], candidates[candidate, _X] = y, x
            candidates[candidate, _STEP_Y], candidates[candidate, _STEP_X] = dy, dx
            candidates[candidate, _HEADING] = paths[path, _HEADING] + _HEADING_CHANGES[change]
            candidates[candidate, _GAP_COUNT] = gap_count
            weights[candidate] = (
                paths[path, _WEIGHT] * (min(max(value / brightness, 0.0), 2.0) + 0.4) * _CHANGE_WEIGHTS[change]
            )
        selected = _select_candidates(candidates, weights[: path_count * len(_HEADING_CHANGES)], hash_table)
        step_count += 1
        path_count = len(selected)
        for path in range(path_count):
            candidate = to_unsigned(selected[path])
            for column in range(_GAP_COUNT + 1):
                paths[path, column] = candidates[candidate, column]
            paths[path, _WEIGHT] = weights[candidate] / weights[selected[0]]
            parents[step_count, path] = selected[path] // len(_HEADING_CHANGES)
            positions[step_count, path, 0] = candidates[candidate, _Y]
            positions[step_count, path, 1] = candidates[candidate, _X]
        if paths[0, _GAP_COUNT] == 0:  # exponential moving average, clipped so that a spine head does not raise it
            brightness += 0.08 * (
                min(sample_bilinear(image, paths[0, _Y], paths[0, _X]), 1.5 * brightness) - brightness
            )
    points = np.empty((step_count, 2))
    index = 0
    for step in range(step_count, 0, -1):
        points[step - 1, 0], points[step - 1, 1] = positions[step, index, 0], positions[step, index, 1]
        index = parents[step, index]
    dark_threshold = max(threshold, _DARK_FRACTION * brightness)
    return points[: _count_valid_points(points, image, clearance, exclusion_radius, dark_threshold)]


@jit_nogil
def _select_candidates(candidates: Array, weights: Array, hash_table: Array) -> Array:
    """Return the indices of at most `_BEAM_WIDTH` candidates, the best first. Overwrites `weights` and `hash_table`.

    Of candidates with nearly the same position and heading, only the best is kept, so that the beam stays diverse.
    """
    best_index = 0
    for index in range(len(weights)):
        best_index = index if weights[index] > weights[best_index] else best_index
    for slot in range(_HASH_SIZE):
        hash_table[slot] = -1
    lower_bound = _MIN_RELATIVE_WEIGHT * weights[best_index]
    upper_bound = weights[best_index]
    for index in range(len(weights)):
        # The paths are close together, so the low bits of their positions distinguish them.
        position_bin = (int(candidates[index, _Y] / 2 + 99) & 7) * 16 + (int(candidates[index, _X] / 2 + 99) & 15)
        slot = to_unsigned(position_bin * 8 + (int(candidates[index, _HEADING] / 0.3 + 8000.5) & 7))
        if hash_table[slot] >= 0 and weights[hash_table[slot]] >= weights[index]:
            weights[index] = 0.0
        else:
            if hash_table[slot] >= 0:
                weights[hash_table[slot]] = 0.0
            hash_table[slot] = index
    min_weight = lower_bound
    for _ in range(12):  # bisect for the weight that fills the beam
        count = 0
        for index in range(len(weights)):
            count += weights[index] >= min_weight
        if count > _BEAM_WIDTH:
            lower_bound = min_weight
        else:
            upper_bound = min_weight
        if count == _BEAM_WIDTH or lower_bound == upper_bound:
            break
        min_weight = math.sqrt(lower_bound * upper_bound)
    selected = np.empty(_BEAM_WIDTH, np.int64)
    selected[0] = best_index
    count = 1
    for index in range(len(weights)):
        if weights[index] >= upper_bound and index != best_index and count < _BEAM_WIDTH:
            selected[count] = index
            count += 1
    return selected[:count]


@jit_nogil
def _count_valid_points(
    points: Array, image: Array, clearance: Array, exclusion_radius: float, dark_threshold: float
) -> int:
    """Count the points before the path leaves the field, joins another line, crosses itself or becomes dark."""
    confirmed_count = 0
    dark_count = 0
    for index in range(len(points)):
        y, x = points[index, 0], points[index, 1]
        if not contains_point(image, y, x):
            return index if index - confirmed_count < 4 else confirmed_count
        if sample_bilinear(clearance, y, x) < 0:
            return index if dark_count == 0 else confirmed_count
        for earlier in range(index - 8):
            if abs(points[earlier, 0] - y) < STEP_LENGTH and abs(points[earlier, 1] - x) < STEP_LENGTH:
                return confirmed_count
        value = sample_bilinear(image, y, x)
        if value == value and sample_bilinear(clearance, y, x) >= exclusion_radius:
            dark_count = dark_count + 1 if value < dark_threshold else 0
            if dark_count > 3:
                break
            if dark_count == 0:
                confirmed_count = index + 1
    return confirmed_count
