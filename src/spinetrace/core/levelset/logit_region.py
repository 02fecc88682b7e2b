"""The learned data term: a region energy whose log-likelihood ratios come from a network."""

from typing import NamedTuple

import cv2
import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator
from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.compiled import Array, jit_inline, jit_nogil, to_unsigned
from spinetrace.core.numerics.imaging import contains_point, sample_bilinear
from spinetrace.core.numerics.patch import Patch

MAX_LOGIT = 4.0
"""The bound on each pixel's logit, so that one network error cannot outweigh the shape prior."""
_STEP_HALF_WIDTH = np.float32(0.9)  # grid pixels, of the smoothed Heaviside step H
_BAND_HALF_WIDTH = np.float32(3.0)  # grid pixels: further from the outline, H is the same for all nearby curves
_MIN_SLOPE = 0.2  # logits per grid pixel


class LogitRegion(NamedTuple):
    """The energy −λ Σ logit × H(−φ): thesis Eq. 3.6, with a network's logit in place of the two means.

    Attributes
    ----------
    log_ratios : (height, width) float32 ndarray
        λ × logit. 0 where data are missing.
    stiffness : (height, width) float32 ndarray
        The energy's second derivative by the normal displacement of the outline, per pixel of its length.
    corner : (int, int)
        The image row and column at which the arrays start.
    outside_log_ratio : float
        The log ratio beyond the arrays.
    """

    log_ratios: Array
    stiffness: Array
    corner: tuple[int, int]
    outside_log_ratio: float

    @classmethod
    def from_logits(cls, logits: Patch, weight: float) -> LogitRegion:
        """Build the term from a network's output, softly clipped to ±`MAX_LOGIT`.

        Parameters
        ----------
        logits : Patch
            float32, on the working grid. Exactly 0 where data are missing.
        weight : float
            λ, the reciprocal of the number of pixels whose errors are correlated.
        """
        bounded = MAX_LOGIT * np.tanh(logits.values / MAX_LOGIT)
        # The floor of |logit| / 2 limits a Newton step to 2 pixels where the logit is flat.
        min_slope = np.maximum(np.abs(bounded) / 2, _MIN_SLOPE)
        slope_y, slope_x = (
            cv2.Sobel(bounded, -1, x_order, 1 - x_order, ksize=1, scale=0.5, borderType=cv2.BORDER_REPLICATE)
            for x_order in (0, 1)
        )
        slope = np.maximum(np.sqrt(slope_y * slope_y + slope_x * slope_x), min_slope)
        stiffness = weight * slope * (logits.values != 0)
        return cls(weight * bounded, stiffness, (logits.top, logits.left), -weight * MAX_LOGIT)

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the energy and its derivatives, evaluated in a narrow band around the outline. See `Term.add_to`."""
        state, distance, basis, to_image, scale, _ = linearisation
        changes = (states - state).T.astype(np.float32, "C")
        is_displaced = len(states) > 1 or changes.any()
        _add_region_energy(
            self.log_ratios,
            self.stiffness,
            *self.corner,
            self.outside_log_ratio,
            *accumulator,
            distance,
            basis,
            to_image,
            scale**2,
            changes,
            _BAND_HALF_WIDTH if is_displaced else _STEP_HALF_WIDTH,
        )


@jit_nogil
def _add_region_energy(
    log_ratios: Array,
    stiffness: Array,
    top: int,
    left: int,
    outside_log_ratio: float,
    energy: Array,
    gradient: Array,
    hessian: Array,
    distance: Array,
    basis: Array,
    to_image: Array,
    pixel_area: float,
    changes: Array,
    band_half_width: np.float32,
) -> None:
    """Implement `LogitRegion.add_to`. `changes` is (state_size, n), so that the inner loops run over the curves."""
    size, state_count = changes.shape
    values = np.empty((1, state_count), np.float32)  # at one pixel: each curve's φ, and then the force on it
    forces = np.zeros((size if gradient.size else 0, state_count), np.float32)
    gram_matrix = np.zeros(hessian.shape, np.float32)
    interior_sum = 0.0
    one = np.float32(1)
    for row in range(distance.shape[0]):
        for column in range(distance.shape[1]):
            base_distance = distance[row, column]
            if base_distance >= band_half_width:
                continue
            y = to_image[0, 0] * row + to_image[0, 1] * column + to_image[0, 2] - top
            x = to_image[1, 0] * row + to_image[1, 1] * column + to_image[1, 2] - left
            is_covered = contains_point(log_ratios, y, x)
            log_ratio = np.float32(
                pixel_area * (sample_bilinear(log_ratios, y, x) if is_covered else outside_log_ratio)
            )
            if base_distance <= -band_half_width:  # it contributes the same to every curve
                interior_sum += np.float64(log_ratio)
                continue
            pixel = to_unsigned(row * distance.shape[1] + column)
            for n in range(state_count):
                values[0, n] = base_distance
            if band_half_width > _STEP_HALF_WIDTH:
                _add_displacements(values, basis, pixel, changes)
            for n in range(state_count):
                # H is the integral of the Epanechnikov kernel, 0.75 (1 − depth²).
                depth = min(max(-values[0, n] / _STEP_HALF_WIDTH, -one), one)
                energy[n] -= log_ratio * (np.float32(0.5) + depth * np.float32(0.25) * (np.float32(3) - depth * depth))
                values[0, n] = log_ratio * np.float32(0.75) * (one - depth * depth) / _STEP_HALF_WIDTH  # Eq. 3.8
            for k in range(len(forces)):
                derivative = basis[pixel, k]
                for n in range(state_count):
                    forces[k, n] += derivative * values[0, n]
            if hessian.size and abs(base_distance) < _STEP_HALF_WIDTH:
                curvature = sample_bilinear(stiffness, y, x) if is_covered else -0.5 * outside_log_ratio
                curvature *= pixel_area * 0.75 * (1 - (base_distance / _STEP_HALF_WIDTH) ** 2) / _STEP_HALF_WIDTH
                for i in range(size):
                    factor = np.float32(curvature) * basis[pixel, i]
                    for k in range(size):
                        gram_matrix[i, k] += factor * basis[pixel, k]
    for n in range(state_count):
        energy[n] -= interior_sum
        for k in range(len(forces)):
            gradient[n, k] += forces[k, n]
    for i in range(len(hessian)):
        for k in range(size):
            hessian[i, k] += gram_matrix[i, k]


@jit_inline
def _add_displacements(values: Array, basis: Array, pixel: int, changes: Array) -> None:
    """Add ``basis[pixel] @ changes`` to `values`. Four rows a pass keep the stores from limiting the speed."""
    size, state_count = changes.shape
    for block in range(size // 4):
        k = 4 * block
        a, b, c, d = basis[pixel, k], basis[pixel, k + 1], basis[pixel, k + 2], basis[pixel, k + 3]
        for n in range(state_count):
            values[0, n] += a * changes[k, n] + b * changes[k + 1, n] + c * changes[k + 2, n] + d * changes[k + 3, n]
    for k in range(size // 4 * 4, size):
        for n in range(state_count):
            values[0, n] += basis[pixel, k] * changes[k, n]
