"""Converts the smoother's estimates of a spine to masks on the image's pixels."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.graph import route_through_array

from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.grid import MICRON, Grid
from spinetrace.core.image.measurement_records import TrackingDiagnostics
from spinetrace.core.image.segmentation import PresenceState, Segmentation
from spinetrace.core.inference.smoother import Estimate
from spinetrace.core.levelset.space import POSITION
from spinetrace.core.models.spine.evidence import SpineEvidence
from spinetrace.core.models.spine.reliability import estimate_reliability
from spinetrace.core.models.spine.state_space import SpineStateSpaceModel
from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.core.numerics.blur import blur_image
from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.imaging import (
    compose_affines,
    find_signed_max,
    invert_affine,
    offset_affine,
    sample_bilinear,
    warp_affine,
)
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.tracking.candidates import CandidateMask
from spinetrace.core.tracking.confidence import estimate_confidence
from spinetrace.core.tracking.interval import TrackingInterval

MIN_OBSERVED_FRACTION = 0.45
"""Of the pixels about a head. With fewer, the spine is unobservable."""
HEAD_HALF_WIDTH_GRID = round(0.3 * MICRON)
"""Of the square in which that fraction is counted."""
_HEAD_CORE_RADIUS_GRID = 0.25 * MICRON  # a head that lies over the shaft keeps this disc
_SHAFT_GAP_GRID = 0.04 * MICRON
_HEAD_RADIUS_GRID = 0.5 * MICRON
_MEAN_SHIFT_SIGMA_GRID = 0.2 * MICRON
_MAX_BRIDGE_DISTANCE_GRID = 0.09 * MICRON  # the largest φ across which a broken neck is reconnected
_BRIDGE_WIDTH_GRID = 0.15 * MICRON
_EIGHT_CONNECTIVITY = np.ones((3, 3), bool)
_OCCLUDED_RELIABILITY_FACTOR = 0.8  # on the reliability of the last unoccluded frame
_CORRECTION_BAND_GRID = 0.3 * MICRON  # about the outline, within which an anchor corrects φ
_CORRECTION_DECAY_FRAMES = 30.0  # over which that correction decays by 1/e
_CONFIDENCE_DECAY_FRAMES = 12.0  # over which an anchor's gain in confidence decays by 1/e


class Visibility(NamedTuple):
    """What is known of a spine in a frame, besides its curve.

    Attributes
    ----------
    z_slices : float
        Depth of the head.
    is_in_view : bool
        Whether the frame can show the spine: it is sharp, registered and covers that depth.
    is_registered : bool
        Whether the frame was registered to the track's previous one.
    evidence : SpineEvidence or None
        None if the detector reports the spine's site as empty.
    event_probability : float or None
        As in `TrackingDiagnostics`.
    is_occluded : bool
        Whether the frame was filtered without data, because of an occlusion.
    """

    z_slices: float
    is_in_view: bool
    is_registered: bool
    evidence: SpineEvidence | None
    event_probability: float | None
    is_occluded: bool = False


class SpineRasterizer:
    """Creates the candidate masks of one tracking interval, frame by frame in its order.

    If the interval starts at an anchor, the anchor's difference from the fitted curve carries over to later frames.

    Parameters
    ----------
    interval : TrackingInterval
        The spine and its frames.
    model : SpineStateSpaceModel
        Supplies the shape space.
    grid : Grid
        Maps the working grid to the image's pixels.
    """

    def __init__(self, interval: TrackingInterval, model: SpineStateSpaceModel, grid: Grid) -> None:
        self._interval = interval
        self._model = model
        self._grid = grid
        self._anchor_correction: Array | None = None
        self._seed_confidence = 1.0
        self._last_reliability = 1.0

    def create_candidate(
        self, frame: int, registered_frame: RegisteredFrame, visibility: Visibility, estimate: Estimate
    ) -> CandidateMask:
        """Create the spine's segmentation and φ in one frame, before overlaps are resolved.

        Parameters
        ----------
        frame : int
            Index of the frame.
        registered_frame : RegisteredFrame
            That frame's data.
        visibility : Visibility
            What the track recorded for that frame.
        estimate : Estimate
            The smoothed posterior.

        Returns
        -------
        CandidateMask
            With no φ if the spine is absent or beyond the stack.
        """
        binned = registered_frame.binned
        slab = registered_frame.get_slab(visibility.z_slices)
        is_start_frame = frame == self._interval.start.frame
        if is_start_frame and self._interval.is_anchored:
            self._anchor_correction = self._compute_anchor_correction(slab, estimate.state)
        intensity = self._model.predict_intensity(estimate.state)
        head_grid = _compute_head_centroid(intensity.values, intensity.top, intensity.left, estimate.state[POSITION])
        is_present = estimate.presence > 0.5
        # Missing pixels nearby would bias the peak.
        if is_present and compute_observed_fraction(slab.observed, head_grid, 2 * HEAD_HALF_WIDTH_GRID) == 1:
            head_grid = _find_nearest_peak(slab.signal, slab.shafts.intensity, slab.noise.dark_variance, head_grid)
        state: PresenceState = "present" if is_present else "absent"
        observed_fraction = compute_observed_fraction(slab.observed, head_grid, HEAD_HALF_WIDTH_GRID)
        if (observed_fraction < MIN_OBSERVED_FRACTION and is_present) or not visibility.is_in_view:
            state = "unobservable"
        linearisation = self._model.space.linearise_curve(estimate.state)
        _, expected_dice, probability_map = estimate_confidence(linearisation, estimate, intensity)
        observed_fraction *= visibility.is_in_view
        class_probabilities: dict[str, float] = {}
        if is_present and visibility.evidence:
            reliability = self._update_reliability(estimate.state, visibility.evidence, visibility.is_occluded)
            confidence = estimate.presence * reliability * (0.75 + 0.25 * observed_fraction)
            class_probabilities = dict(zip(CLASS_NAMES, visibility.evidence.class_probabilities.tolist(), strict=True))
        else:  # a seed that was never on a spine must not be reported confidently as a lost spine
            confidence = abs(2 * estimate.presence - 1) * self._seed_confidence
        if is_start_frame and not self._interval.is_anchored:
            self._seed_confidence = min(2.5 * confidence, 1.0)
        y_px, x_px = self._grid.to_pixels(head_grid).tolist()
        diagnostics = TrackingDiagnostics(
            expected_dice_error=1 - expected_dice,
            presence_probability=estimate.presence,
            is_blurred=bool(registered_frame.is_blurred),
            is_registered=bool(visibility.is_registered),
            event_probability=visibility.event_probability,
        )
        segmentation = Segmentation(
            None,
            state,
            y_px,
            x_px,
            confidence,
            effective_sample_size=estimate.effective_particles,
            probability_map=probability_map,
            depth=binned.estimate_depth_extent(head_grid, visibility.z_slices),
            diagnostics=diagnostics,
            class_probabilities=class_probabilities,
        )
        if not is_present or not binned.is_depth_in_range(head_grid, visibility.z_slices, margin=1.0):
            return CandidateMask(replace(segmentation, probability_map=None), None)
        distance = self._rasterize_distance(slab, estimate.state, self._grid.axis_zooms)
        if self._anchor_correction is not None:
            frame_gap = abs(frame - self._interval.start.frame)
            pixels_to_shape_grid = compose_affines(
                invert_affine(self._model.space.build_affine(estimate.state)), self._grid.get_patch_affine(distance)
            )
            correction = warp_affine(self._anchor_correction, pixels_to_shape_grid, distance.values.shape, 0.0)
            distance.values[:] += math.exp(-frame_gap / _CORRECTION_DECAY_FRAMES) * correction
            # The correction removes the errors that this frame has in common with the anchor's.
            confidence_gain = 0.9 * math.exp(-frame_gap / _CONFIDENCE_DECAY_FRAMES) * (2 * estimate.presence - 1)
            segmentation = replace(segmentation, confidence=confidence + confidence_gain * (1 - confidence))
        return CandidateMask(segmentation, distance)

    def _update_reliability(self, state: Array, evidence: SpineEvidence, is_occluded: bool) -> float:
        """Return the probability that the curve of `state` is usable, and record it unless the spine is occluded."""
        if is_occluded:  # the network's mask is uninformative, and the volume is unreliable
            return _OCCLUDED_RELIABILITY_FACTOR * self._last_reliability
        mask = self._model.rasterize_soft_mask(state)
        self._last_reliability = estimate_reliability(self._model.segmenter.network, mask, evidence)
        return self._last_reliability

    def _rasterize_distance(self, slab: SlabDecomposition, state: Array, zoom: Array) -> Patch:
        """Return φ. The region term does not locate a spine's base, so its curve is clipped at the shaft."""
        margin = _CORRECTION_BAND_GRID + 1 if self._interval.is_anchored else 0.5
        top, left, distance = self._model.space.rasterize_distance(state, zoom, margin)
        if self._model.is_prior_free:
            _clip_at_shaft(distance, top, left, zoom, slab.shafts.clearance, state[POSITION])
        return Patch(top, left, distance)

    def _compute_anchor_correction(self, slab: SlabDecomposition, state: Array) -> Array:
        """Return the anchor's φ minus that of the curve fitted to its frame.

        The difference holds detail that the shape space lacks, and the user's convention for where a spine ends.
        It lies on the shape grid, so it moves and scales with the spine.
        """
        assert self._interval.start.initial_mask
        space = self._model.space

        def warp_to_shape_grid(distance: Patch) -> Array:
            affine = offset_affine(space.build_affine(state), distance.top, distance.left)
            return warp_affine(distance.values, affine, space.grid_shape, np.nan)

        drawn = warp_to_shape_grid(self._grid.compute_signed_distance(self._interval.start.initial_mask))
        fitted = warp_to_shape_grid(self._rasterize_distance(slab, state, np.ones(2)))
        is_in_band = np.minimum(np.abs(drawn), np.abs(fitted)) < _CORRECTION_BAND_GRID
        difference = np.clip(drawn - fitted, -2 * _CORRECTION_BAND_GRID, 2 * _CORRECTION_BAND_GRID)
        return blur_image(np.asarray(difference * is_in_band, np.float32), 0.5)


def extract_connected_mask(distance: Array, allowed: Array, head_px: tuple[int, int], zoom: float) -> Array:
    """Extract the component of φ ≤ 0 that contains the head, filling holes and bridging narrow breaks in the neck.

    Parameters
    ----------
    distance : (height, width) ndarray of float32
        φ in grid pixels, sampled on the image's pixels.
    allowed : (height, width) ndarray of bool
        The pixels that no other spine occupies.
    head_px : (int, int)
        Index of the head in `distance`.
    zoom : float
        Grid pixels per image pixel.

    Returns
    -------
    (height, width) ndarray of bool
    """
    inside, is_simply_connected = _threshold_distance(distance, allowed)
    if is_simply_connected:
        return inside
    inside_pixels = np.argwhere(inside)
    start = tuple(inside_pixels[((inside_pixels - head_px) ** 2).sum(1).argmin()])
    dilated = allowed & (distance <= max(distance.min(), _MAX_BRIDGE_DISTANCE_GRID))
    dilated_labels, _ = ndimage.label(dilated, _EIGHT_CONNECTIVITY)
    reachable = dilated_labels == dilated_labels[start]
    inside &= reachable
    labels, component_count = ndimage.label(inside, _EIGHT_CONNECTIVITY)
    costs = np.where(reachable, np.maximum(distance, 0) + 0.05, np.inf)
    for label in set(range(1, component_count + 1)) - {labels[start]}:
        end = np.unravel_index(np.where(labels == label, distance, np.inf).argmin(), labels.shape)
        path, _ = route_through_array(costs, start, end)
        is_off_path = np.ones_like(inside)
        is_off_path[tuple(np.transpose(path))] = False
        inside |= reachable & (ndimage.distance_transform_edt(is_off_path) * zoom < _BRIDGE_WIDTH_GRID / 2)
    return np.asarray(ndimage.binary_fill_holes(inside) & allowed)


@jit
def _threshold_distance(distance: Array, allowed: Array) -> tuple[Array, bool]:
    """Return the mask, and whether it is empty or has Euler number 1, counted by bit quads (Gray, 1971)."""
    row_count, column_count = distance.shape
    level = max(-find_signed_max(distance, -1.0), 0.0)
    mask = np.empty(distance.shape, np.bool_)
    is_empty = True
    for row in range(row_count):
        for column in range(column_count):
            mask[row, column] = allowed[row, column] & (distance[row, column] <= level)
            is_empty &= not mask[row, column]
    quad_sum = 0  # four times the Euler number
    for row in range(row_count + 1):
        for column in range(column_count + 1):
            top_left = row > 0 and column > 0 and mask[row - 1, column - 1]
            top_right = row > 0 and column < column_count and mask[row - 1, column]
            bottom_left = row < row_count and column > 0 and mask[row, column - 1]
            bottom_right = row < row_count and column < column_count and mask[row, column]
            count = int(top_left) + int(top_right) + int(bottom_left) + int(bottom_right)
            quad_sum += int(count == 1) - int(count == 3) - 2 * int(count == 2 and top_left == bottom_right)
    return mask, is_empty or quad_sum == 4


@jit
def _clip_at_shaft(distance: Array, top: int, left: int, zoom: Array, clearance: Array, head_grid: Array) -> None:
    """Subtract the shaft from the shape in `distance`, in place, except for a disc about the head."""
    for row in range(distance.shape[0]):
        for column in range(distance.shape[1]):
            y = (top + row + 0.5) * zoom[0] - 0.5
            x = (left + column + 0.5) * zoom[1] - 0.5
            core_distance = math.sqrt((y - head_grid[0]) ** 2 + (x - head_grid[1]) ** 2) - _HEAD_CORE_RADIUS_GRID
            shaft_depth = _SHAFT_GAP_GRID - sample_bilinear(clearance, y, x)
            distance[row, column] = max(distance[row, column], min(shaft_depth, core_distance))


@jit
def _compute_head_centroid(intensity: Array, top: int, left: int, origin_grid: Array) -> Array:
    """Return the centroid above half maximum, weighted towards `origin_grid`: a wide base can be the brighter."""
    weights = np.empty(intensity.shape, np.float32)
    for row in range(intensity.shape[0]):
        for column in range(intensity.shape[1]):
            squared_distance = (top + row - origin_grid[0]) ** 2 + (left + column - origin_grid[1]) ** 2
            weights[row, column] = intensity[row, column] / (1 + squared_distance / (4 * _HEAD_RADIUS_GRID**2)) ** 2
    half_maximum = 0.5 * find_signed_max(weights, 1.0)
    weight_sum = 1e-30
    y_sum, x_sum = 1e-30 * origin_grid[0], 1e-30 * origin_grid[1]
    for row in range(intensity.shape[0]):
        for column in range(intensity.shape[1]):
            weight = max(weights[row, column] - half_maximum, 0.0)
            weight_sum += weight
            y_sum, x_sum = y_sum + weight * (top + row), x_sum + weight * (left + column)
    centroid = np.empty(2)
    centroid[0], centroid[1] = y_sum / weight_sum, x_sum / weight_sum
    return centroid


@jit
def _find_nearest_peak(signal: Array, shaft_intensity: Array, dark_variance: float, start_grid: Array) -> Array:
    """Return the intensity peak near `start_grid`, by mean shift. A faint signal moves it only a little."""
    radius = round(3 * _MEAN_SHIFT_SIGMA_GRID)
    centre = start_grid.copy()
    for _ in range(3):
        weight_sum = 4 * _MEAN_SHIFT_SIGMA_GRID**2 * math.sqrt(dark_variance) + 1e-30
        y_sum, x_sum = weight_sum * start_grid[0], weight_sum * start_grid[1]
        top, left = round(centre[0]) - radius, round(centre[1]) - radius
        for y in range(max(top, 0), min(top + 2 * radius + 1, signal.shape[0])):
            for x in range(max(left, 0), min(left + 2 * radius + 1, signal.shape[1])):
                weight = math.exp(-0.5 * ((y - centre[0]) ** 2 + (x - centre[1]) ** 2) / _MEAN_SHIFT_SIGMA_GRID**2)
                weight *= max(signal[y, x] - 0.75 * shaft_intensity[y, x], 0.0)
                weight_sum += weight
                y_sum, x_sum = y_sum + weight * y, x_sum + weight * x
        centre[0], centre[1] = y_sum / weight_sum, x_sum / weight_sum
    return centre


@jit
def compute_observed_fraction(observed: Array, head_grid: Array, half_width: int) -> float:
    """Compute the fraction of a square about a head that has data. Pixels outside the image are missing.

    Parameters
    ----------
    observed : (height, width) ndarray of float32
        1 where there are data, on the working grid.
    head_grid : (2,) ndarray
        Centre (y, x) of the square.
    half_width : int
        In grid pixels.

    Returns
    -------
    float
    """
    y, x = round(head_grid[0]), round(head_grid[1])
    observed_sum = 0.0
    for row in range(max(y - half_width, 0), min(y + half_width + 1, observed.shape[0])):
        for column in range(max(x - half_width, 0), min(x + half_width + 1, observed.shape[1])):
            observed_sum += observed[row, column]
    return observed_sum / (2 * half_width + 1) ** 2
