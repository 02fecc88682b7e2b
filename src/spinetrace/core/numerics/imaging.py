"""Bilinear interpolation, affine transforms and order statistics of images.

An affine is a (2, 3) float64 matrix that maps (row, column, 1) to (y, x).
"""

import math

import numpy as np

from spinetrace.core.numerics.compiled import Array, jit, jit_inline, jit_nogil, to_unsigned


@jit
def find_signed_max(image: Array, sign: float) -> float:
    """Return the maximum of ``sign * image``, ignoring NaN.

    Parameters
    ----------
    image : float32 ndarray
        Of any shape.
    sign : float
        1 for the maximum, or −1 for the negated minimum.
    """
    flat = image.ravel()
    factor = np.float32(sign)
    maximum = np.float32(-np.inf)
    for i in range(flat.size):
        maximum = flat[i] * factor if flat[i] * factor > maximum else maximum
    return float(maximum)


def select_quantile(values: Array, fraction: float) -> float:
    """Return the nearest-rank quantile, which is several times faster than `numpy.quantile` for small arrays.

    Parameters
    ----------
    values : ndarray
        Of any shape, not empty.
    fraction : float
        From 0 for the minimum to 1 for the maximum.
    """
    rank = round(fraction * (values.size - 1))
    return float(np.partition(values, rank, axis=None)[rank])


@jit_inline
def sample_bilinear(image: Array, y: float, x: float) -> float:
    """Interpolate an image bilinearly at one position.

    Parameters
    ----------
    image : (height, width) float32 ndarray
    y, x : float
        In pixels. A position outside the image is clamped to its edge.
    """
    if 0 <= y < image.shape[0] - 1 and 0 <= x < image.shape[1] - 1:
        row, column = int(y), int(x)
    else:
        y, x = min(y, image.shape[0] - 1.0) if y > 0 else 0.0, min(x, image.shape[1] - 1.0) if x > 0 else 0.0
        row = max(min(int(y), image.shape[0] - 2), 0)
        column = max(min(int(x), image.shape[1] - 2), 0)
    top, bottom = to_unsigned(row), to_unsigned(min(row + 1, image.shape[0] - 1))
    left, right = to_unsigned(column), to_unsigned(min(column + 1, image.shape[1] - 1))
    y_fraction, x_fraction = np.float32(y - row), np.float32(x - column)
    upper = image[top, left] + x_fraction * (image[top, right] - image[top, left])
    lower = image[bottom, left] + x_fraction * (image[bottom, right] - image[bottom, left])
    return float(upper + y_fraction * (lower - upper))


@jit_inline
def contains_point(image: Array, y: float, x: float) -> bool:
    """Return whether (y, x) lies on a pixel of `image`. Pixel centres have integer coordinates."""
    return bool((y >= -0.5) & (y <= image.shape[0] - 0.5) & (x >= -0.5) & (x <= image.shape[1] - 0.5))


@jit_nogil
def warp_affine(image: Array, affine: Array, shape: tuple[int, ...], fill_value: float) -> Array:
    """Resample an image through an affine transform, with bilinear interpolation.

    Parameters
    ----------
    image : (height, width) float32 ndarray
    affine : (2, 3) ndarray
        From output pixels to `image` pixels.
    shape : (int, int)
        Of the output.
    fill_value : float
        For positions outside `image`. NaN selects the nearest edge pixel instead.

    Returns
    -------
    float32 ndarray of `shape`
    """
    height, width = shape
    warped = np.empty((height, width), np.float32)
    is_clamped = math.isnan(fill_value)
    for row in range(height):
        for column in range(width):
            y = affine[0, 0] * row + affine[0, 1] * column + affine[0, 2]
            x = affine[1, 0] * row + affine[1, 1] * column + affine[1, 2]
            warped[row, column] = (
                sample_bilinear(image, y, x) if is_clamped or contains_point(image, y, x) else fill_value
            )
    return warped


@jit
def invert_affine(affine: Array) -> Array:
    """Return the (2, 3) inverse of a nonsingular (2, 3) `affine`."""
    inverse = np.empty((2, 3))
    determinant = affine[0, 0] * affine[1, 1] - affine[0, 1] * affine[1, 0]
    inverse[0, 0], inverse[0, 1] = affine[1, 1] / determinant, -affine[0, 1] / determinant
    inverse[1, 0], inverse[1, 1] = -affine[1, 0] / determinant, affine[0, 0] / determinant
    for row in range(2):
        inverse[row, 2] = -inverse[row, 0] * affine[0, 2] - inverse[row, 1] * affine[1, 2]
    return inverse


@jit
def offset_affine(affine: Array, top: int, left: int) -> Array:
    """Convert an affine into an image to one into a crop of that image.

    Parameters
    ----------
    affine : (2, 3) ndarray
    top, left : int
        The crop's first row and column in the image.

    Returns
    -------
    (2, 3) ndarray
    """
    shifted = affine.copy()
    shifted[0, 2] -= top
    shifted[1, 2] -= left
    return shifted


def compose_affines(outer: Array, inner: Array) -> Array:
    """Return the (2, 3) affine that applies `inner`, then `outer`."""
    composed = outer[:, :2] @ inner
    composed[:, 2] += outer[:, 2]
    return np.asarray(composed)


def build_similarity_affine(position: Array, angle: float, scale: float, origin: tuple[float, float]) -> Array:
    """Build the affine that rotates and scales a grid about its origin, and maps that origin to a position.

    Parameters
    ----------
    position : (2,) ndarray
        (y, x) in output pixels.
    angle : float
        In radians, from the y axis towards the x axis.
    scale : float
        Output pixels per grid pixel.
    origin : (float, float)
        (row, column) in grid pixels.

    Returns
    -------
    (2, 3) ndarray
    """
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    y, x = position.tolist()
    row, column = origin
    return np.array([[cos, -sin, y - cos * row + sin * column], [sin, cos, x - sin * row - cos * column]])
