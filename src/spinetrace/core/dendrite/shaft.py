"""The shaft model of an image: all long structures, traced, fitted and subtracted one by one, brightest first."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from spinetrace.core.dendrite.fragment import find_fragment
from spinetrace.core.dendrite.tracing import (
    STEP_LENGTH,
    compute_ridge_strengths,
    has_dark_flanks,
    is_ridge,
    measure_ridge,
    trace_line,
)
from spinetrace.core.dendrite.tube import MAX_SPINE_DISTANCE, Tube
from spinetrace.core.dendrite.tube_fitting import ResidualImage, fit_tube, refit_tube
from spinetrace.core.image.binned_frame import Plane
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.blur import blur_image, compute_edge_weights, compute_local_mean
from spinetrace.core.numerics.compiled import Array, jit, jit_nogil, to_unsigned
from spinetrace.core.numerics.imaging import sample_bilinear, select_quantile
from spinetrace.core.numerics.patch import Patch

_RIDGE_SIGMA = 0.25 * MICRON  # of the smoothing before tracing
_INPAINTING_SIGMA = 0.4 * MICRON  # missing scan lines are interpolated over this distance, for tracing only
_START_STRIDE = 4  # grid pixels between the candidate starting points of a trace
_MIN_RELATIVE_STRENGTH = 0.025  # of the brightest line
_MIN_LENGTH = 4.0 * MICRON
# A long neck, or a row of heads, stays near its dendrite. A branch or an axon has at least `_MIN_ISOLATED_LENGTH`
# that is further than `_ISOLATION_DISTANCE` from it.
_ISOLATION_DISTANCE = 1.5 * MICRON
_MIN_ISOLATED_LENGTH = 2.1 * MICRON
_SPINE_ZONE_WIDTH = 5.1 * MICRON  # a line that stays this near to a shaft may consist of its spines
_SHAFT_MARGIN = 0.5 * MICRON  # nearer to a fitted shaft, its residual hides the flanks of another line


@dataclass(frozen=True)
class Shafts:
    """The fitted shafts of one image. The maps are (height, width) float32 on the working grid.

    Attributes
    ----------
    intensity : array
        Modelled fluorescence of the shafts and axons.
    clearance : array
        Signed distance to the edge of the nearest shaft, in grid pixels: negative inside, and at most
        `MAX_SPINE_DISTANCE`.
    reference : array
        Peak intensity of the nearest shaft, averaged along a few µm. Zero where there is no shaft.
    tubes : list of Tube
        The dendrites, which can have spines.
    axons : list of Tube
        Other long structures, which only contribute to `intensity`.
    """

    intensity: Array
    clearance: Array
    reference: Array
    tubes: list[Tube]
    axons: list[Tube]


def find_shafts(plane: Plane, drawn_lines: Sequence[Array] = (), min_brightness: float = 0.0) -> Shafts:
    """Trace and fit all shafts of an image.

    Parameters
    ----------
    plane : Plane
        A background-subtracted image on the working grid.
    drawn_lines : sequence of (n, 2) float arrays
        The user's centre lines, as (y, x) in grid pixels. If there are any, all traced lines are treated as axons.
    min_brightness : float
        Fainter lines are not traced. In the units of `plane.signal`.

    Returns
    -------
    Shafts
        With the drawn lines first, then the traced ones, brightest first.
    """
    search = _ShaftSearch(plane)
    for line in drawn_lines:
        search.fit_line(line, exclusion_radius=0.0, is_dendrite=True)
    search.trace_remaining_lines(min_brightness, are_dendrites=not drawn_lines)
    if not search.shafts.tubes and not min_brightness:
        fragment = find_fragment(plane)
        if fragment is not None:
            search.fit_line(fragment, exclusion_radius=0.0, is_dendrite=True)
    return search.shafts


def refit_shafts(plane: Plane, tubes: Sequence[Tube], axons: Sequence[Tube]) -> Shafts:
    """Adjust the template's shafts to one frame, without tracing.

    Parameters
    ----------
    plane : Plane
        The frame, or a slab of it.
    tubes, axons : sequence of Tube
        The template's, with their centre lines already warped to `plane`.

    Returns
    -------
    Shafts
        Its tubes and axons correspond to the given ones in order, and point for point.
    """
    model = _ShaftModel(plane)
    for index, template_tube in enumerate([*tubes, *axons]):
        model.add_tube(refit_tube(model.residual, template_tube), is_dendrite=index < len(tubes))
    return model.shafts


def extend_shafts(plane: Plane, shafts: Shafts, lines: Sequence[Array], is_stack: bool) -> Shafts:
    """Fit further dendrites, leaving those that are already fitted as they are.

    Parameters
    ----------
    plane : Plane
        The image that `shafts` were fitted to.
    shafts : Shafts
        It is not modified.
    lines : sequence of (n, 2) float arrays
        The new centre lines, as (y, x) in grid pixels.
    is_stack : bool
        Whether `plane` is a projection. A line that mostly overlaps a fitted shaft then lies at another depth.

    Returns
    -------
    Shafts
        With the new tubes last. An axon that lies along one of them is dropped.
    """
    model = _ShaftModel(plane)
    for tube in shafts.tubes:
        if tube.exclusion_radius < 0:  # hidden in the projection
            model.shafts.tubes.append(tube)
        else:
            model.add_tube(tube, is_dendrite=True)
    for line in lines:
        clearance = ndimage.map_coordinates(model.residual.clearance, line.T, order=0, mode="nearest")
        if is_stack and np.median(clearance) < _SHAFT_MARGIN:
            ones = np.ones_like(plane.signal)
            image = ResidualImage(plane.signal, model.residual.observed, ones, plane.noise)
            model.shafts.tubes.append(fit_tube(image, -np.inf, line))
        else:
            model.add_tube(fit_tube(model.residual, 0.0, line), is_dendrite=True)
    for axon in shafts.axons:
        if np.median(ndimage.map_coordinates(model.shafts.clearance, axon.line.T, order=0, mode="nearest")) > 0:
            model.add_tube(axon, is_dendrite=False)
    return model.shafts


class _ShaftModel:
    """The shafts that are fitted so far, and the image with them subtracted."""

    def __init__(self, plane: Plane) -> None:
        self.shafts = Shafts(
            intensity=np.zeros_like(plane.signal),
            clearance=np.full_like(plane.signal, MAX_SPINE_DISTANCE),
            reference=np.zeros_like(plane.signal),
            tubes=[],
            axons=[],
        )
        self.residual = ResidualImage(
            signal=plane.signal.copy(),
            observed=plane.observed.astype(np.float32),
            clearance=np.full_like(plane.signal, MAX_SPINE_DISTANCE),
            noise=plane.noise,
        )

    def add_tube(self, tube: Tube, is_dendrite: bool) -> list[Patch]:
        """Add `tube` to the maps, subtract it from the residual, and return its intensity.

        Only pixels near the line are updated, so the cost does not grow with the field.
        """
        shafts = self.shafts
        residual = self.residual
        median_brightness = select_quantile(tube.brightness, 0.5)
        (shafts.tubes if is_dendrite else shafts.axons).append(tube)
        patches = []
        for patch, edge_distance, brightness in tube.render_maps(residual.signal.shape):
            patches.append(patch)
            if not tube.observed_fraction.any():
                continue
            window = np.s_[patch.top : patch.bottom, patch.left : patch.right]
            shafts.intensity[window] += patch.values
            residual.signal[window] -= patch.values
            np.minimum(residual.clearance[window], edge_distance, out=residual.clearance[window])
            if is_dendrite:
                _update_nearest_shaft(
                    edge_distance,
                    brightness,
                    median_brightness,
                    patch.top,
                    patch.left,
                    shafts.clearance,
                    shafts.reference,
                )
        return patches


class _ShaftSearch(_ShaftModel):
    """A model that also keeps a smoothed residual, in which it traces further lines."""

    def __init__(self, plane: Plane) -> None:
        super().__init__(plane)
        signal = self.residual.signal
        observed = self.residual.observed
        # The fraction of the smoothing kernel that lies inside the field. NaN far from any data.
        self._support = compute_edge_weights(len(signal), signal.shape[1], _RIDGE_SIGMA)
        if not plane.observed.all():
            signal[:] = np.where(plane.observed, signal, compute_local_mean(signal, observed, _INPAINTING_SIGMA))
            self._support[(blur_image(observed, _INPAINTING_SIGMA) < 0.25) & ~plane.observed] = np.nan
        self._smoothed = blur_image(signal, _RIDGE_SIGMA) / self._support

    def fit_line(self, points: Array, exclusion_radius: float, is_dendrite: bool) -> None:
        """Fit a tube along `points` (n, 2), add it to the model, and subtract it from the smoothed residual."""
        tube = fit_tube(self.residual, exclusion_radius, points)
        for patch in self.add_tube(tube, is_dendrite):
            smoothed = blur_image(patch.values, _RIDGE_SIGMA) / patch.crop_image(self._support)
            Patch(patch.top, patch.left, smoothed).add_to(self._smoothed, -1.0)

    def trace_remaining_lines(self, min_brightness: float, are_dendrites: bool) -> None:
        """Trace from each ridge point in order of decreasing strength, and fit the lines that pass as shafts."""
        clearance = self.residual.clearance
        # 3σ of the smoothed noise.
        noise_threshold = 3 * math.sqrt(self.residual.noise.dark_variance / (4 * math.pi)) / _RIDGE_SIGMA
        threshold = max(noise_threshold, min_brightness)
        strengths = compute_ridge_strengths(self._smoothed, _START_STRIDE, threshold)
        max_strength = float(max(strengths.max(), self.shafts.reference.max()))
        threshold = max(threshold, _MIN_RELATIVE_STRENGTH * max_strength)
        rows, columns = np.nonzero(strengths > threshold)
        queue = list(zip((-strengths[rows, columns]).tolist(), rows.tolist(), columns.tolist(), strict=True))
        heapq.heapify(queue)
        is_rejected = np.zeros(strengths.shape, bool)
        while queue:
            negated_strength, row, column = heapq.heappop(queue)
            y, x = row * _START_STRIDE, column * _START_STRIDE
            if is_rejected.item(row, column) or clearance.item(y, x) < _ISOLATION_DISTANCE:
                continue
            strength, heading = measure_ridge(self._smoothed, float(y), float(x), threshold)
            if strength < -0.7 * negated_strength:  # a line that contributed to it has since been subtracted
                if strength:
                    heapq.heappush(queue, (-strength, row, column))
                continue
            # The spines of an earlier shaft can be brighter than a faint line.
            exclusion_radius = (0.3 if strength > 0.3 * max_strength else 1.4) * MICRON
            points = trace_line(
                self._smoothed, clearance, exclusion_radius, float(y), float(x), heading, strength, threshold
            )
            if self._is_shaft(points, exclusion_radius, is_bright=strength > 0.5 * max_strength):
                self.fit_line(points, exclusion_radius, are_dendrites)
            else:
                for row, column in np.round(points / _START_STRIDE).astype(int).tolist():
                    is_rejected[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True

    def _is_shaft(self, points: Array, exclusion_radius: float, is_bright: bool) -> bool:
        """Return whether a traced line is long, distinct from the earlier lines, and a continuous ridge."""
        if len(points) * STEP_LENGTH < _MIN_LENGTH:
            return False
        last_pixel = np.array(self._smoothed.shape) - 1
        pixels = tuple(np.minimum(np.maximum(points + 0.5, 0).astype(int), last_pixel).T)
        clearance = self.residual.clearance[pixels]
        is_observed = self.residual.observed[pixels] > 0
        is_isolated = (clearance > _ISOLATION_DISTANCE) & is_observed
        if np.count_nonzero(is_isolated) * STEP_LENGTH < _MIN_ISOLATED_LENGTH + exclusion_radius:
            return False
        if not is_bright and clearance.max() <= _SPINE_ZONE_WIDTH:
            # Out-of-focus background can join a few heads into a line. Fitted as a shaft, it would absorb their
            # fluorescence, so such a line must leave the field and be a ridge along its whole length.
            reaches_border = points.min() < STEP_LENGTH or (last_pixel - points).min() < STEP_LENGTH
            reaches_missing_data = not (is_observed[0] and is_observed[-1])
            if not (reaches_border or reaches_missing_data):
                return False
            if not has_dark_flanks(self._smoothed, points, (clearance > _SHAFT_MARGIN) & is_observed):
                return False
        return is_ridge(self._smoothed, points, is_isolated)


@jit
def compute_shaft_direction(clearance: Array, y: float, x: float) -> tuple[float, float]:
    """Compute the direction towards the nearest shaft, as the negative gradient of `clearance`.

    Parameters
    ----------
    clearance : (height, width) float32 array
        `Shafts.clearance`.
    y, x : float
        Position in grid pixels.

    Returns
    -------
    dy, dx : float
        A unit vector, or a shorter one where the direction is ambiguous.
    """
    dy = (sample_bilinear(clearance, y - 2, x) - sample_bilinear(clearance, y + 2, x)) / 4
    dx = (sample_bilinear(clearance, y, x - 2) - sample_bilinear(clearance, y, x + 2)) / 4
    return dy, dx


@jit_nogil
def _update_nearest_shaft(
    edge_distance: Array,
    brightness: Array,
    median_brightness: float,
    top: int,
    left: int,
    clearance: Array,
    reference: Array,
) -> None:
    """Write a new tube's maps, whose corner is (`top`, `left`), into `clearance` and `reference` where it is nearer."""
    for y in range(edge_distance.shape[0]):
        for x in range(edge_distance.shape[1]):
            pixel = to_unsigned(top + y), to_unsigned(left + x)
            # Beside a far brighter shaft, a faint line is a passing axon: it is subtracted, but it has no spines.
            is_faint = reference[pixel] > 3.5 * min(brightness[y, x], median_brightness)
            if edge_distance[y, x] < clearance[pixel] and not (is_faint and clearance[pixel] < 2.7 * MICRON):
                clearance[pixel] = edge_distance[y, x]
                if not is_faint:
                    reference[pixel] = brightness[y, x]
