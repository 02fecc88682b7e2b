"""Parametric level sets. A curve's state is a vector: its pose, its log brightness, and its shape coefficients.

    φ(p) = scale × (mean + modes @ coefficients)(rotation⁻¹ (p − position) / scale),    φ < 0 inside

The shape force of a kernel density lies in the span of the training shapes. Evolving the coefficients is therefore
the level-set flow, projected onto that span once instead of at every step.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spinetrace.core.numerics.compiled import Array, jit, to_unsigned
from spinetrace.core.numerics.imaging import build_similarity_affine, warp_affine

# Indices into a state. The position is in working-grid pixels, and the angle in radians.
Y, X, ANGLE, LOG_SCALE, LOG_BRIGHTNESS, FIRST_MODE = range(6)
POSITION = slice(Y, X + 1)
SHAPE = slice(FIRST_MODE, None)

_MARGIN = 4.0  # grid pixels around the outline that a linearisation covers, for blur and for differing particles
_OUTSIDE_DISTANCE = 5.0  # grid pixels: the value of φ beyond the shape grid


class Linearisation(NamedTuple):
    """The first-order expansion of φ about one state: φ(z) ≈ distance + basis @ (z − state).

    It is sampled on a small window that rotates and scales with the curve.

    Attributes
    ----------
    state : (state_size,) float64 ndarray
        The expansion point.
    distance : (height, width) float32 ndarray
        φ at `state`, in working-grid pixels.
    basis : (height × width, state_size) float32 ndarray
        The Jacobian of φ with respect to the state.
    to_image : (2, 3) ndarray
        The affine from the window to the image.
    scale : float
        Image pixels per window pixel.
    components : tuple of ComponentLinearisation
        For the union of several curves, the expansion of each.
    """

    state: Array
    distance: Array
    basis: Array
    to_image: Array
    scale: float
    components: tuple[ComponentLinearisation, ...] = ()


class ComponentLinearisation(NamedTuple):
    """The expansion of one curve of a group.

    Attributes
    ----------
    linearisation : Linearisation
        About the component's own state.
    jacobian : (component_state_size, group_state_size) ndarray
        Of the component's state with respect to the group's.
    """

    linearisation: Linearisation
    jacobian: Array


@dataclass(frozen=True, eq=False)
class ShapeSpace:
    """A linear space of signed distance functions on a fixed grid, the shape grid.

    Attributes
    ----------
    mean : (height, width) float32 ndarray
        φ for zero coefficients.
    modes : (height, width, mode_count) float32 ndarray
        The change in φ for a unit change in each coefficient.
    origin : (int, int)
        The grid pixel that a state's position refers to. At angle 0, the grid's axes are the image's.
    """

    mean: Array
    modes: Array
    origin: tuple[int, int]

    @property
    def state_size(self) -> int:
        """The length of a state vector."""
        return FIRST_MODE + int(self.modes.shape[2])

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The (height, width) of the shape grid."""
        return self.mean.shape

    @cached_property
    def _mode_rows(self) -> Array:
        """(mode_count, height × width). A product with long rows is faster than one with short rows."""
        return self.modes.reshape(self.mean.size, -1).T.copy()

    def compute_distance(self, coefficients: Array) -> Array:
        """Evaluate φ on the shape grid.

        Parameters
        ----------
        coefficients : (mode_count,) ndarray

        Returns
        -------
        (height, width) float32 ndarray
        """
        changes = coefficients.astype(np.float32) @ self._mode_rows
        return np.asarray(self.mean + changes.reshape(self.mean.shape))

    def build_affine(self, state: Array) -> Array:
        """Return the (2, 3) affine from the shape grid to the image, for the pose of `state`."""
        return build_similarity_affine(state[POSITION], state[ANGLE], math.exp(state[LOG_SCALE]), self.origin)

    def linearise_curve(self, state: Array) -> Linearisation:
        """Expand φ to first order, on a window around the curve.

        Parameters
        ----------
        state : (state_size,) float64 ndarray
            The expansion point.
        """
        scale = math.exp(state[LOG_SCALE])
        grid_distance = self.compute_distance(state[SHAPE])
        top, left, distance, basis = _linearise_curve(grid_distance, self.modes, *self.origin, state[ANGLE], scale)
        window_origin = self.origin[0] - top, self.origin[1] - left
        to_image = build_similarity_affine(state[POSITION], state[ANGLE], scale, window_origin)
        return Linearisation(state, distance, basis, to_image, scale, ())

    def rasterize_distance(self, state: Array, zoom: float | Array, margin: float) -> tuple[int, int, Array]:
        """Sample φ on an axis-aligned raster around the curve.

        Parameters
        ----------
        state : (state_size,) float64 ndarray
        zoom : float or (2,) ndarray
            The size of a raster pixel in working-grid pixels, for both axes or for (y, x).
        margin : float
            Around the curve, in working-grid pixels.

        Returns
        -------
        top, left : int
            The crop's offset in raster pixels.
        distance : (height, width) float32 ndarray
            In working-grid pixels.
        """
        zoom_y, zoom_x = zoom.tolist() if isinstance(zoom, np.ndarray) else (zoom, zoom)
        distance = self.compute_distance(state[SHAPE])
        # The raster covers a sublevel set, which is not empty even if the curve has vanished.
        level = 1.0 if distance[self.origin] < 0 else max(float(distance.min()), 0.0) + 1.0
        top, left, shape, to_grid = _find_raster(
            distance, level, self.build_affine(state), float(zoom_y), float(zoom_x), margin
        )
        raster = warp_affine(distance, to_grid, shape, _OUTSIDE_DISTANCE)
        raster *= math.exp(state[LOG_SCALE])
        return top, left, raster


def build_cosine_space(
    shape: tuple[int, int], origin: tuple[int, int], radius: float, min_wavelength: float
) -> ShapeSpace:
    """Build a shape space that needs no training: a disc, with a low-pass DCT-II basis as its modes.

    Parameters
    ----------
    shape : (int, int)
        Of the shape grid.
    origin : (int, int)
        The disc's centre.
    radius : float
        Of the disc, in grid pixels.
    min_wavelength : float
        Of the cosines, in grid pixels.
    """
    height, width = shape
    rows, columns = np.indices(shape)
    cosines = [
        np.cos(np.pi * y_frequency * (rows + 0.5) / height) * np.cos(np.pi * x_frequency * (columns + 0.5) / width)
        for y_frequency in range(height)
        for x_frequency in range(width)
        if math.hypot(y_frequency / height, x_frequency / width) * min_wavelength <= 2
    ]
    disc = np.hypot(rows - origin[0], columns - origin[1]) - radius
    return ShapeSpace(disc.astype(np.float32), np.stack(cosines, axis=2).astype(np.float32), origin)


@jit
def _linearise_curve(
    grid_distance: Array, modes: Array, origin_row: int, origin_column: int, angle: float, scale: float
) -> tuple[int, int, Array, Array]:
    """Return the top and left of a `Linearisation`'s window on the shape grid, and its `distance` and `basis`."""
    height, width, mode_count = modes.shape

    # The window is the bounding box of the curve and the origin, plus a margin.
    top, bottom = origin_row, origin_row
    left, right = origin_column, origin_column
    for row in range(height):
        for column in range(width):
            if grid_distance[row, column] < 0.5:
                top, bottom = min(top, row), max(bottom, row)
                left, right = min(left, column), max(right, column)
    cos, sin = math.cos(angle), math.sin(angle)
    margin = int(_MARGIN / min(scale, 1.0))
    top, bottom = max(top - margin, 0), min(bottom + margin + 1, height)
    left, right = max(left - margin, 0), min(right + margin + 1, width)

    distance = np.empty((bottom - top, right - left), np.float32)
    basis = np.empty((distance.size, FIRST_MODE + mode_count), np.float32)
    scale_float32 = np.float32(scale)
    pixel = to_unsigned(0)
    for row in range(max(top, 0), bottom):
        above, below = max(row - 1, 0), min(row + 1, height - 1)
        for column in range(max(left, 0), right):
            before, after = max(column - 1, 0), min(column + 1, width - 1)
            # Central differences, or one-sided ones at the edge of the grid.
            slope_y = (grid_distance[below, column] - grid_distance[above, column]) * (
                0.5 if below - above == 2 else 1.0
            )
            slope_x = (grid_distance[row, after] - grid_distance[row, before]) * (0.5 if after - before == 2 else 1.0)
            value = grid_distance[row, column]
            y, x = row - origin_row, column - origin_column
            distance[to_unsigned(row - top), to_unsigned(column - left)] = scale * value
            basis[pixel, Y], basis[pixel, X] = sin * slope_x - cos * slope_y, -sin * slope_y - cos * slope_x
            basis[pixel, ANGLE] = scale * (slope_y * x - slope_x * y)
            basis[pixel, LOG_SCALE] = scale * (value - slope_y * y - slope_x * x)
            basis[pixel, LOG_BRIGHTNESS] = 0
            for k in range(mode_count):
                basis[pixel, to_unsigned(FIRST_MODE + k)] = scale_float32 * modes[row, column, k]
            pixel += to_unsigned(1)
    return top, left, distance, basis


@jit
def _find_raster(
    distance: Array, level: float, to_image: Array, zoom_y: float, zoom_x: float, margin: float
) -> tuple[int, int, tuple[int, int], Array]:
    """Return the top, left and shape of the raster around `distance` < `level`, and its affine to the shape grid."""
    min_y = min_x = math.inf
    max_y = max_x = -math.inf
    for row in range(distance.shape[0]):
        for column in range(distance.shape[1]):
            if distance[row, column] < level:
                y = to_image[0, 0] * row + to_image[0, 1] * column + to_image[0, 2]
                x = to_image[1, 0] * row + to_image[1, 1] * column + to_image[1, 2]
                min_y, max_y = min(min_y, y), max(max_y, y)
                min_x, max_x = min(min_x, x), max(max_x, x)
    top, left = math.floor((min_y - margin) / zoom_y), math.floor((min_x - margin) / zoom_x)
    height = math.ceil((max_y + margin + 1) / zoom_y) - top
    width = math.ceil((max_x + margin + 1) / zoom_x) - left

    # The inverse of a similarity transform is its transpose over the squared scale.
    squared_scale = to_image[0, 0] ** 2 + to_image[1, 0] ** 2
    corner_y = (top + 0.5) * zoom_y - 0.5 - to_image[0, 2]
    corner_x = (left + 0.5) * zoom_x - 0.5 - to_image[1, 2]
    to_grid = np.empty((2, 3))
    for axis in range(2):
        y_factor, x_factor = to_image[0, axis] / squared_scale, to_image[1, axis] / squared_scale
        to_grid[axis, 0] = y_factor * zoom_y
        to_grid[axis, 1] = x_factor * zoom_x
        to_grid[axis, 2] = y_factor * corner_y + x_factor * corner_x
    return top, left, (max(height, 2), max(width, 2)), to_grid
