"""The grid that holds a spine's shape: the head's centre at the origin, and the base directly below it."""

import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance
from spinetrace.core.numerics.imaging import build_similarity_affine, warp_affine

GRID_SHAPE = (64, 29)
"""In grid pixels. It holds a spine 5.5 µm long and 2.2 µm wide, before scaling."""
GRID_ORIGIN = (12, 14)
"""Index of the head's centre."""
_UPSAMPLING = 3  # distances are computed on a finer raster, for subpixel accuracy


def compute_aligned_distance(mask: Array, zoom: float, head: Array, angle: float, scale: float = 1.0) -> Array:
    """Resample a spine's mask onto the shape grid, as a signed distance function.

    Parameters
    ----------
    mask : (height, width) ndarray of bool
        The spine.
    zoom : float
        Grid pixels per pixel of `mask`.
    head : (2,) ndarray
        Head position (y, x) in `mask`'s pixels.
    angle : float
        Direction from the head to the base, in radians.
    scale : float
        Size of the spine relative to the aligned shape.

    Returns
    -------
    ndarray
        φ in grid pixels, with shape `GRID_SHAPE`.
    """
    affine = compute_shape_to_mask_affine(head + 1, angle, scale / (zoom * _UPSAMPLING), _UPSAMPLING)
    smoothed_mask = ndimage.gaussian_filter(np.pad(mask, 1).astype(np.float32), 0.5)
    fine_shape = (GRID_SHAPE[0] * _UPSAMPLING, GRID_SHAPE[1] * _UPSAMPLING)
    fine_mask = warp_affine(smoothed_mask, affine, fine_shape, 0.0) > min(0.5, 0.9 * smoothed_mask.max())
    return np.asarray(compute_signed_distance(fine_mask)[::_UPSAMPLING, ::_UPSAMPLING] / _UPSAMPLING)


def soften_distance(distance: Array) -> Array:
    """Return the fraction of each pixel that lies inside, as float32, from φ in pixels."""
    return np.asarray(np.minimum(np.maximum(0.5 - 0.7 * distance, 0), 1), np.float32)


def compute_shape_to_mask_affine(head: Array, angle: float, step: float, upsampling: int) -> Array:
    """Compute the similarity transform from an upsampled shape grid to a mask's pixels.

    Parameters
    ----------
    head : (2,) ndarray
        Head position (y, x) in the mask's pixels, to which `GRID_ORIGIN` maps.
    angle : float
        Direction from the head to the base, in radians.
    step : float
        Mask pixels per pixel of the upsampled grid.
    upsampling : int
        Pixels of the upsampled grid per pixel of the shape grid.

    Returns
    -------
    (2, 3) ndarray
    """
    return build_similarity_affine(head, angle, step, (GRID_ORIGIN[0] * upsampling, GRID_ORIGIN[1] * upsampling))
