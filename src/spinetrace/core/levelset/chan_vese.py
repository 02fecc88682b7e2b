"""The Chan-Vese data term (Chan and Vese 2001; thesis Eq. 3.6 and 3.8), extended to domed and blurred objects."""

import math
from typing import NamedTuple

import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator
from spinetrace.core.levelset.space import LOG_BRIGHTNESS, Linearisation
from spinetrace.core.numerics.blur import blur_batch, blur_image
from spinetrace.core.numerics.compiled import (
    Array,
    jit,
    jit_inline,
    jit_nogil,
    to_runtime_int,
    to_unsigned,
)
from spinetrace.core.numerics.imaging import offset_affine, warp_affine

_SIMD_WIDTH = 8  # a batch of curves is padded to a multiple of this
_STEP_HALF_WIDTH = np.float32(0.7)  # grid pixels, of the smoothed Heaviside step H


class Optics(NamedTuple):
    """The image formation model of a curve. The defaults approximate plain Chan-Vese: uniform inside, and sharp.

    Attributes
    ----------
    blur_sigma : float
        Of the Gaussian point spread function, in grid pixels.
    dome_depth : float
        The depth inside the outline, in grid pixels, at which the object has half its full brightness.
    """

    blur_sigma: float = 0.0
    dome_depth: float = 0.2

    def render_intensity(self, distance: Array, brightness: float) -> Array:
        """Predict the image of a curve.

        Parameters
        ----------
        distance : (height, width) float32 ndarray
            φ, in grid pixels.
        brightness : float
            The intensity deep inside the curve.

        Returns
        -------
        (height, width) float32 ndarray
        """
        profile, _ = _compute_profile(distance, np.float32(self.dome_depth))
        return blur_image(profile, self.blur_sigma) * np.float32(brightness)


class Clutter(NamedTuple):
    """Spatially correlated noise, such as out-of-focus background or other objects.

    With W the pixel weights, the noise has the precision matrix √W (1 − fraction × blur) √W.

    Attributes
    ----------
    fraction : float
        Of any smooth residual that is attributed to clutter, from 0 to 1.
    sigma : float
        Of the Gaussian blur that defines "smooth", in grid pixels.
    """

    fraction: float = 0.0
    sigma: float = 0.0


class ChanVese(NamedTuple):
    """The energy ½ Σ weight × ((image − model)² − image²), with model = brightness × blur(H(−φ)).

    The outside mean, m_out, has been subtracted from the image, and the state's brightness is m_in. Subtracting the
    energy of an empty model leaves a sum over the object's own pixels. Energies are therefore comparable between
    poses, and 0 means that the object is absent.

    Attributes
    ----------
    weights : (height, width) float32 ndarray
        The inverse variance of each pixel. 0 where data are missing.
    weighted_image : (height, width) float32 ndarray
        The result of `apply_precision`.
    corner : (int, int)
        The image row and column at which the arrays start.
    optics : Optics
    clutter : Clutter
    """

    weights: Array
    weighted_image: Array
    corner: tuple[int, int]
    optics: Optics
    clutter: Clutter = Clutter()

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the energy, its gradient and its Gauss-Newton Hessian. See `Term.add_to`."""
        _add_data_energy(self, accumulator, linearisation, states)


def apply_precision(image: Array, weights: Array, clutter_fraction: float, clutter_sigma: float) -> Array:
    """Multiply an image by the precision matrix of its noise.

    Parameters
    ----------
    image : (height, width) float32 ndarray
    weights : (height, width) float32 ndarray
        The inverse variance of each pixel.
    clutter_fraction, clutter_sigma : float
        The fields of `Clutter`.

    Returns
    -------
    (height, width) float32 ndarray
    """
    batch = image.reshape(image.size, 1)
    product = _apply_precision_batch(batch, weights.ravel(), len(image), clutter_fraction, clutter_sigma)
    return product.reshape(image.shape)


@jit
def _apply_precision_batch(
    images: Array, weights: Array, height: int, clutter_fraction: float, clutter_sigma: float
) -> Array:
    """Implement `apply_precision` for (pixel_count, batch_size) `images`."""
    pixel_count, batch_size = images.shape
    root_weights = np.empty(weights.size, np.float32)
    for pixel in range(pixel_count):
        root_weights[pixel] = np.sqrt(weights[pixel])
    whitened = np.zeros((pixel_count, batch_size), np.float32)
    _scale_difference(whitened, images, root_weights, np.float32(0))
    blurred = blur_batch(whitened.reshape(height, -1), batch_size, clutter_sigma, to_runtime_int(1))
    product = blurred.reshape(pixel_count, batch_size)
    _scale_difference(product, whitened, root_weights, np.float32(clutter_fraction))
    return product


@jit_nogil
def _scale_difference(target: Array, source: Array, factors: Array, fraction: np.float32) -> None:
    """Set target = factors × (source − fraction × target), with one factor for each row."""
    # For one column, a literal batch size lets the compiler vectorize over the rows instead.
    if target.shape[1] == 1:
        _scale_flat_difference(target.ravel(), source.ravel(), factors, fraction, 1)
    else:
        _scale_flat_difference(target.ravel(), source.ravel(), factors, fraction, target.shape[1])


@jit_inline
def _scale_flat_difference(target: Array, source: Array, factors: Array, fraction: np.float32, batch_size: int) -> None:
    for pixel in range(len(factors)):
        factor = factors[pixel]
        for n in range(batch_size):
            index = to_unsigned(pixel * batch_size + n)
            target[index] = factor * (source[index] - fraction * target[index])


@jit_nogil
def _compute_profile(distance: Array, dome_depth: np.float32) -> tuple[Array, Array]:
    """Return the smoothed, domed step H(−φ), and its derivative by φ."""
    profile = np.empty_like(distance)
    slope = np.empty_like(distance)
    flat_distance = distance.ravel()
    flat_profile = profile.ravel()
    flat_slope = slope.ravel()
    zero, one, half = np.float32(0), np.float32(1), np.float32(0.5)
    for i in range(flat_distance.size):
        # `depth` is a smoothed max(−φ, 0), and `ramp` is its derivative by −φ.
        ramp = min(max((_STEP_HALF_WIDTH - flat_distance[i]) * (half / _STEP_HALF_WIDTH), zero), one)
        depth = _STEP_HALF_WIDTH * ramp * ramp + max(-flat_distance[i] - _STEP_HALF_WIDTH, zero)
        inverse = one / (depth + dome_depth)
        flat_profile[i] = depth * inverse
        flat_slope[i] = -dome_depth * inverse * inverse * ramp
    return profile, slope


@jit_nogil
def _add_data_energy(
    term: ChanVese, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array
) -> None:
    """Implement `ChanVese.add_to`."""
    energy, gradient, hessian = accumulator
    state, distance, basis, to_image, scale, _ = linearisation
    blur_sigma, dome_depth = term.optics
    clutter_fraction, clutter_sigma = term.clutter
    height, width = distance.shape
    state_count, size = states.shape
    pixel_count = distance.size
    affine = offset_affine(to_image, term.corner[0], term.corner[1])
    weights = warp_affine(term.weights, affine, (height, width), 0.0).ravel()
    weighted_image = warp_affine(term.weighted_image, affine, (height, width), 0.0).ravel()
    pixel_area = scale * scale
    blur_sigma = blur_sigma / scale
    clutter_sigma = clutter_sigma / scale

    # From here the curve's index is the innermost axis, so each loop over it is vectorized.
    batch_size = state_count if state_count == 1 else -(-state_count // _SIMD_WIDTH) * _SIMD_WIDTH
    changes = np.zeros((size, batch_size), np.float32)
    brightness = np.zeros(batch_size, np.float32)
    is_displaced = state_count > 1
    for n in range(state_count):
        brightness[n] = math.exp(states[n, LOG_BRIGHTNESS])
        for k in range(size):
            changes[k, n] = states[n, k] - state[k]
            is_displaced |= changes[k, n] != 0
    distances = distance.reshape(pixel_count, 1)
    flat_distance = distance.ravel()
    if is_displaced:
        distances = np.dot(basis, changes)
        for pixel in range(pixel_count):
            base_distance = flat_distance[pixel]
            for n in range(batch_size):
                distances[pixel, n] += base_distance

    profile, slope = _compute_profile(distances, np.float32(dome_depth))
    blurred = blur_batch(profile.reshape(height, width * batch_size), batch_size, blur_sigma, to_runtime_int(1))
    unit_intensity = blurred.reshape(pixel_count, batch_size)
    residuals = _apply_precision_batch(unit_intensity, weights, height, clutter_fraction, clutter_sigma)
    doubled_energy, brightness_gradient = _compute_residuals(unit_intensity, residuals, brightness, weighted_image)
    for n in range(state_count):
        energy[n] += 0.5 * pixel_area * doubled_energy[n]

    if gradient.size:  # Eq. 3.8: the residuals, propagated back through the blur to the outline
        forces = blur_batch(residuals.reshape(height, width * batch_size), batch_size, blur_sigma, to_runtime_int(1))
        flat_forces = forces.ravel()
        flat_slope = slope.ravel()
        for i in range(flat_forces.size):
            flat_forces[i] *= flat_slope[i]
        projected_forces = np.dot(forces.reshape(pixel_count, batch_size).T, basis)
        for n in range(state_count):
            for k in range(size):
                gradient[n, k] += pixel_area * brightness[n] * projected_forces[n, k]
            gradient[n, LOG_BRIGHTNESS] += pixel_area * brightness_gradient[n]

    if hessian.size:
        if is_displaced:
            profile, slope = _compute_profile(distance.reshape(pixel_count, 1), np.float32(dome_depth))
        gauss_newton_matrix = _compute_gauss_newton_matrix(
            profile, slope, basis, weights.reshape(height, width), blur_sigma, clutter_fraction, clutter_sigma
        )
        factor = pixel_area * math.exp(2 * state[LOG_BRIGHTNESS])
        for i in range(size):
            for k in range(size):
                hessian[i, k] += factor * gauss_newton_matrix[i, k]


@jit_nogil
def _compute_residuals(
    unit_intensity: Array, residuals: Array, brightness: Array, weighted_image: Array
) -> tuple[Array, Array]:
    """Return twice each curve's energy, and the energy's derivative by log brightness.

    On entry, `residuals` holds precision @ `unit_intensity`. On return, it holds precision @ (model − image).
    """
    pixel_count, batch_size = unit_intensity.shape
    doubled_energy = np.zeros(batch_size, np.float32)
    brightness_gradient = np.zeros(batch_size, np.float32)
    for pixel in range(pixel_count):
        observed = weighted_image[pixel]
        for n in range(batch_size):
            residual = brightness[n] * residuals[pixel, n] - observed
            residuals[pixel, n] = residual
            model = brightness[n] * unit_intensity[pixel, n]
            doubled_energy[n] += model * (residual - observed)
            brightness_gradient[n] += model * residual
    return doubled_energy, brightness_gradient


@jit_nogil
def _compute_gauss_newton_matrix(
    profile: Array,
    slope: Array,
    basis: Array,
    weights: Array,
    blur_sigma: float,
    clutter_fraction: float,
    clutter_sigma: float,
) -> Array:
    """Return Jᵀ @ precision @ J, with J the Jacobian of the unit-brightness model by the state."""
    height, width = weights.shape
    pixel_count, size = basis.shape
    stride = 2 if blur_sigma > 1 else 1  # a blurred Jacobian is smooth enough to subsample
    jacobian = np.empty((pixel_count, size), np.float32)
    for pixel in range(pixel_count):
        factor = slope[pixel, 0]
        for k in range(size):
            jacobian[pixel, k] = factor * basis[pixel, k]
        jacobian[pixel, LOG_BRIGHTNESS] = profile[pixel, 0]
    blurred = blur_batch(jacobian.reshape(height, width * size), size, blur_sigma, stride).reshape(-1, size)

    # The buffer is reused for the blurred, subsampled and weighted Jacobian.
    sample_count = 0
    for row in range(0, height, stride):
        for column in range(0, width, stride):
            weight = weights[row, column]
            if stride > 1:
                next_row, next_column = min(row + 1, height - 1), min(column + 1, width - 1)
                weight += weights[next_row, column] + weights[row, next_column] + weights[next_row, next_column]
            factor = np.sqrt(weight)
            pixel = row // stride * width + column
            for k in range(size):
                jacobian[sample_count, k] = factor * blurred[pixel, k]
            sample_count += 1
    jacobian = jacobian[:sample_count]
    filtered = jacobian
    if clutter_fraction:
        sampled_height = (height - 1) // stride + 1
        filtered = blur_batch(jacobian.reshape(sampled_height, -1), size, clutter_sigma / stride, to_runtime_int(1))
        filtered = filtered.reshape(sample_count, size)
        for pixel in range(sample_count):
            for k in range(size):
                filtered[pixel, k] = jacobian[pixel, k] - np.float32(clutter_fraction) * filtered[pixel, k]
    return np.asarray(np.dot(jacobian.T, filtered))
