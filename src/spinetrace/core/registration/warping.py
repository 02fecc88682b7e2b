"""The coordinate transform between two images: a smooth deformation followed by an affine map."""

import math
from typing import NamedTuple

import numpy as np

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array, jit, jit_inline, jit_nogil
from spinetrace.core.numerics.imaging import (
    build_similarity_affine,
    compose_affines,
    contains_point,
    invert_affine,
    sample_bilinear,
)

NODE_SPACING = round(1.2 * MICRON)
"""Distance between the nodes of a deformation field, in grid pixels."""


class Warp(NamedTuple):
    """Map from (y, x) positions in a fixed image to positions in a moving image, both in grid pixels.

    Attributes
    ----------
    affine : (2, 3) float64 array
    deformation : (2, rows, columns) float32 array
        The y and x displacement at each node, interpolated bilinearly and added before `affine` is applied.
    """

    affine: Array
    deformation: Array = np.zeros((2, 1, 1), np.float32)

    @classmethod
    def from_shift(cls, shift: Array) -> Warp:
        """Create a pure translation.

        Parameters
        ----------
        shift : (2,) float array
            (y, x) in grid pixels.
        """
        return cls(np.column_stack([np.eye(2), shift]))

    @property
    def rotation(self) -> float:
        """Rotation angle of `affine`, in radians."""
        return math.atan2(self.affine[1, 0], self.affine[0, 0])

    def __call__(self, positions: Array) -> Array:
        """Map `positions` (..., 2) in the fixed image to the moving image."""
        points = np.array(positions, float, order="C").reshape(-1, 2)
        return _warp_points(self.affine, self.deformation, points).reshape(positions.shape)

    def apply_inverse(self, positions: Array) -> Array:
        """Map positions in the moving image to the fixed image.

        Parameters
        ----------
        positions : (..., 2) array
            (y, x) in grid pixels.

        Returns
        -------
        (..., 2) float64 array
        """
        points = np.array(positions, float, order="C").reshape(-1, 2)
        return _unwarp_points(self.affine, self.deformation, points).reshape(positions.shape)

    def resample_image(self, image: Array, stride: int, shape: tuple[int, ...]) -> Array:
        """Resample the moving image bilinearly at the pixels of the fixed image.

        Parameters
        ----------
        image : (height, width) float32 array
            The moving image.
        stride : int
            Grid pixels per pixel, of both `image` and the result.
        shape : tuple of int
            Shape of the result.

        Returns
        -------
        float32 array of `shape`
            NaN at pixels that map outside `image`.
        """
        return _resample_image(self.affine, self.deformation, image, stride, shape[0], shape[1])

    def compose_with(self, second: Warp, shape: tuple[int, ...]) -> Warp:
        """Return the warp that applies this one and then `second`.

        Parameters
        ----------
        second : Warp
        shape : tuple of int
            Shape of the fixed image in grid pixels. The result's deformation field covers it.
        """
        nodes = compute_node_positions(shape)
        rigid = Warp(compose_affines(second.affine, self.affine))
        displacements = rigid.apply_inverse(second(self(nodes))) - nodes
        return rigid._replace(deformation=np.ascontiguousarray(np.moveaxis(displacements, 2, 0), np.float32))


def compute_node_positions(shape: tuple[int, ...]) -> Array:
    """Compute the positions of a deformation field's nodes.

    Parameters
    ----------
    shape : tuple of int
        (height, width) of the fixed image, in grid pixels.

    Returns
    -------
    (rows, columns, 2) float64 array
        (y, x) in grid pixels. Each node is at the centre of a square of side `NODE_SPACING`.
    """
    node_indices = np.indices([side // NODE_SPACING + 1 for side in shape])
    return np.moveaxis(node_indices, 0, 2) * NODE_SPACING + NODE_SPACING / 2


def fit_landmark_warp(landmark_pairs: Array) -> Warp:
    """Fit a similarity transform (translation, rotation and scale) to landmarks by least squares.

    Parameters
    ----------
    landmark_pairs : (n, 2, 2) float array
        For each landmark, its (y, x) in the fixed and in the moving image, in grid pixels.

    Returns
    -------
    Warp
        A pure translation if all landmarks are within 1 µm of their centroid.
    """
    fixed = landmark_pairs[:, 0] @ [1, 1j]
    moving = landmark_pairs[:, 1] @ [1, 1j]
    centred = fixed - fixed.mean()
    factor = np.vdot(centred, moving) / np.vdot(centred, centred) if np.abs(centred).max() > MICRON else 1 + 0j
    fixed_centroid = landmark_pairs[:, 0].mean(0)
    moving_centroid = landmark_pairs[:, 1].mean(0)
    return Warp(build_similarity_affine(moving_centroid, float(np.angle(factor)), abs(factor), tuple(fixed_centroid)))


@jit_inline
def sample_deformation(deformation: Array, y: float, x: float) -> tuple[float, float]:
    """Return the displacement (dy, dx) of a deformation field at (y, x), all in grid pixels."""
    dy = sample_bilinear(deformation[0], y / NODE_SPACING - 0.5, x / NODE_SPACING - 0.5)
    dx = sample_bilinear(deformation[1], y / NODE_SPACING - 0.5, x / NODE_SPACING - 0.5)
    return dy, dx


@jit_inline
def apply_affine(affine: Array, y: float, x: float) -> tuple[float, float]:
    """Return the image of the point (y, x) under the (2, 3) matrix `affine`."""
    return affine[0, 0] * y + affine[0, 1] * x + affine[0, 2], affine[1, 0] * y + affine[1, 1] * x + affine[1, 2]


@jit
def _warp_points(affine: Array, deformation: Array, points: Array) -> Array:
    """Apply the warp to `points` (n, 2) in place, and return them."""
    for index in range(len(points)):
        dy, dx = sample_deformation(deformation, points[index, 0], points[index, 1])
        points[index, 0], points[index, 1] = apply_affine(affine, points[index, 0] + dy, points[index, 1] + dx)
    return points


@jit
def _unwarp_points(affine: Array, deformation: Array, points: Array) -> Array:
    """Apply the inverse warp to `points` (n, 2) in place, and return them."""
    inverse = invert_affine(affine)
    for index in range(len(points)):
        y, x = apply_affine(inverse, points[index, 0], points[index, 1])
        points[index, 0], points[index, 1] = y, x
        for _ in range(5):  # fixed-point iteration, which converges quickly because the deformation is smooth
            dy, dx = sample_deformation(deformation, points[index, 0], points[index, 1])
            points[index, 0], points[index, 1] = y - dy, x - dx
    return points


@jit_nogil
def _resample_image(affine: Array, deformation: Array, image: Array, stride: int, rows: int, columns: int) -> Array:
    """Implement `Warp.resample_image`, interpolating the deformation in y once for each row."""
    resampled = np.empty((rows, columns), np.float32)
    row_displacements = np.empty((deformation.shape[2] + 1, 2))
    for row in range(rows):
        for node in range(len(row_displacements)):
            row_displacements[node, 0], row_displacements[node, 1] = sample_deformation(
                deformation, float(row * stride), (node + 0.5) * NODE_SPACING
            )
        for column in range(columns):
            node_coordinate = min(max(column * stride / NODE_SPACING - 0.5, 0.0), len(row_displacements) - 2.0)
            node = int(node_coordinate)
            fraction = node_coordinate - int(node_coordinate)
            dy = row_displacements[node, 0] + fraction * (row_displacements[node + 1, 0] - row_displacements[node, 0])
            dx = row_displacements[node, 1] + fraction * (row_displacements[node + 1, 1] - row_displacements[node, 1])
            y, x = apply_affine(affine, row * stride + dy, column * stride + dx)
            y, x = y / stride, x / stride
            resampled[row, column] = sample_bilinear(image, y, x) if contains_point(image, y, x) else np.nan
    return resampled
