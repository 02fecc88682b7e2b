"""Signed distance functions, which are negative inside a shape."""

import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array


def compute_signed_distance(mask: Array, spacing: Array | tuple[float, float] = (1.0, 1.0)) -> Array:
    """Compute the signed Euclidean distance to a mask's boundary, which runs along the pixel edges.

    Parameters
    ----------
    mask : (height, width) ndarray
        Nonzero inside. Everything beyond the array is outside.
    spacing : (2,) array_like
        The height and width of a pixel.

    Returns
    -------
    (height, width) float32 ndarray
        In the unit of `spacing`, negative inside.
    """
    padded = np.pad(np.asarray(mask, bool), 1)
    half_pixel = min(spacing) / 2
    outside = ndimage.distance_transform_edt(~padded, spacing) - half_pixel
    inside = ndimage.distance_transform_edt(padded, spacing) - half_pixel
    return np.array(np.where(padded, -inside, outside)[1:-1, 1:-1], np.float32)


def find_deepest_point(distance: Array) -> Array:
    """Find the centre of a shape's thickest region. For a spine, that is the centre of the head.

    Parameters
    ----------
    distance : (height, width) ndarray
        A signed distance function.

    Returns
    -------
    (2,) ndarray
        (y, x) in pixels: the weighted centroid of the connected region that is deeper than 70% of the maximum depth.
    """
    weights = np.maximum(0.7 * distance.min() - distance, 0) ** 2
    labels, _ = ndimage.label(weights)
    deepest_label = labels.flat[distance.argmin()]
    return np.array(ndimage.center_of_mass(weights * (labels == deepest_label)))
