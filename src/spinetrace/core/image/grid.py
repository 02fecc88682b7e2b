"""The working grid: every frame is analysed at one physical pitch, whatever the microscope."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.distance import compute_signed_distance
from spinetrace.core.numerics.imaging import invert_affine, warp_affine
from spinetrace.core.numerics.patch import Patch

GRID_PITCH_UM = 0.1
"""Side of a grid pixel. It oversamples the PSF of a two-photon microscope, so binning preserves the resolution."""
MICRON = 1 / GRID_PITCH_UM
"""Grid pixels per µm. Lengths in this package are in grid pixels."""


@dataclass(frozen=True)
class Grid:
    """Maps the pixels of an image onto grid pixels that cover the same area.

    Attributes
    ----------
    image_shape : tuple of int
        (height, width) in image pixels.
    pixel_sizes : tuple of float
        (y, x) in µm. For objects other than spines they are nominal, and scale the objects to the size of spines.
    """

    image_shape: tuple[int, int]
    pixel_sizes: tuple[float, float]

    @cached_property
    def pixel_size(self) -> float:
        """The side of a square of the same area."""
        return math.sqrt(math.prod(self.pixel_sizes))

    @cached_property
    def zoom(self) -> float:
        """Grid pixels per image pixel, on average."""
        return self.pixel_size / GRID_PITCH_UM

    @cached_property
    def axis_zooms(self) -> Array:
        """Grid pixels per image pixel, along y and x."""
        return np.asarray(np.array(self.pixel_sizes) / GRID_PITCH_UM)

    def to_grid(self, pixels: Array) -> Array:
        """Convert (..., 2) coordinates (y, x) from image pixels to grid pixels."""
        return np.asarray((pixels + 0.5) * self.axis_zooms - 0.5)

    def to_pixels(self, grid_pixels: Array) -> Array:
        """Convert (..., 2) coordinates (y, x) from grid pixels to image pixels."""
        return np.asarray((grid_pixels + 0.5) / self.axis_zooms - 0.5)

    def get_patch_affine(self, patch: Patch) -> Array:
        """Return the (2, 3) affine from indices of `patch`, in image pixels, to grid coordinates."""
        return np.column_stack([np.diag(self.axis_zooms), self.to_grid(np.array([patch.top, patch.left]))])

    def bin_image(self, image: Array) -> Array:
        """Resample an image to the working grid by area-weighted averaging.

        Parameters
        ----------
        image : array
            Of shape `image_shape`.

        Returns
        -------
        (height, width) float32
            The mean intensity in each grid pixel.
        """
        row_weights, column_weights = self._binning_matrices
        return np.ascontiguousarray((column_weights @ (row_weights @ image).T).T, dtype=np.float32)

    def compute_coverage(self, mask: Patch, margin: int) -> Patch:
        """Compute the fraction of each grid pixel that a mask covers.

        Parameters
        ----------
        mask : Patch
            Boolean, in image pixels.
        margin : int
            Padding in grid pixels.

        Returns
        -------
        Patch
            float32, on the working grid.
        """
        zoom_y, zoom_x = self.axis_zooms.tolist()
        top, left = math.floor(mask.top * zoom_y) - margin, math.floor(mask.left * zoom_x) - margin
        bottom, right = math.ceil(mask.bottom * zoom_y) + margin, math.ceil(mask.right * zoom_x) + margin
        coverage = np.zeros((bottom - top, right - left), np.float32)
        _accumulate_coverage(mask.values, mask.top * zoom_y - top, mask.left * zoom_x - left, zoom_y, zoom_x, coverage)
        return Patch(top, left, coverage)

    def compute_signed_distance(self, mask: Patch) -> Patch:
        """Compute the signed distance of a mask on the working grid.

        Parameters
        ----------
        mask : Patch
            Boolean, in image pixels.

        Returns
        -------
        Patch
            Distances in grid pixels, within about 1 µm of the mask.
        """
        padded = self.compute_pixel_signed_distance(mask, MICRON)
        top, left = np.ceil(self.axis_zooms * (padded.top, padded.left)).astype(int).tolist()
        row_count, column_count = (self.axis_zooms * padded.values.shape).astype(int) - 1
        to_pixels = invert_affine(self.get_patch_affine(padded) - [[0, 0, top], [0, 0, left]])
        return Patch(top, left, warp_affine(padded.values, to_pixels, (row_count, column_count), np.nan))

    def compute_pixel_signed_distance(self, mask: Patch, margin: float) -> Patch:
        """Compute the signed distance of a mask at the resolution of the image.

        Parameters
        ----------
        mask : Patch
            Boolean, in image pixels.
        margin : float
            Padding in grid pixels.

        Returns
        -------
        Patch
            Distances in grid pixels, sampled at image pixels.
        """
        padded = mask.pad_values(math.ceil(margin / self.axis_zooms.min()))
        return Patch(padded.top, padded.left, compute_signed_distance(padded.values, self.axis_zooms))

    @cached_property
    def _binning_matrices(self) -> list[sparse.csr_array]:
        return [
            _build_binning_matrix(pixel_count, zoom)
            for pixel_count, zoom in zip(self.image_shape, self.axis_zooms, strict=True)
        ]


@jit
def _accumulate_coverage(mask: Array, top: float, left: float, zoom_y: float, zoom_x: float, coverage: Array) -> None:
    """Add to `coverage` the area by which each pixel of `mask` overlaps each grid pixel."""
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            if mask[row, column]:
                y, x = top + row * zoom_y, left + column * zoom_x
                for grid_row in range(int(y), math.ceil(y + zoom_y)):
                    for grid_column in range(int(x), math.ceil(x + zoom_x)):
                        coverage[grid_row, grid_column] += (min(grid_row + 1, y + zoom_y) - max(grid_row, y)) * (
                            min(grid_column + 1, x + zoom_x) - max(grid_column, x)
                        )


def _build_binning_matrix(pixel_count: int, zoom: float) -> sparse.csr_array:
    """Return the (grid pixels, image pixels) overlap weights along one axis. Each row sums to 1."""
    grid_pixel_count = max(round(pixel_count * zoom), 1)
    grid_pixel = np.arange(grid_pixel_count)[:, None]
    pixel = np.floor(grid_pixel / zoom).astype(int) + np.arange(math.ceil(1 / zoom) + 1)
    overlap = np.minimum((pixel + 1) * zoom, grid_pixel + 1) - np.maximum(pixel * zoom, grid_pixel)
    overlap = np.where((pixel < pixel_count) & (overlap > 1e-6), overlap, 0)
    overlap /= overlap.sum(1, keepdims=True)
    is_nonzero = overlap > 0
    return sparse.csr_array(
        (overlap[is_nonzero], (np.nonzero(is_nonzero)[0], pixel[is_nonzero])),
        (grid_pixel_count, pixel_count),
        dtype=np.float32,
    )
