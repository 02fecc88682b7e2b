"""Padding of any shape: a constant region at the border, which another program's registration or crop left."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Fixed parameters of the detection of padding."""

    min_border_px: int = 12  # consecutive pixels of the border that have the padding's value
    min_area_px: int = 40
    small_area_fraction: float = 0.01  # of the image: smaller padding matters only if it is far from the background,
    min_small_contrast: float = 4.0  # in mean differences between adjacent pixels
    min_data_fraction: float = 0.3  # of the image: less is a thresholded object on an empty background
    closing_side_px: int = 5  # bridges the pixels with no photon, if the background has the padding's value
    blend_width_px: int = 2  # interpolation mixes the padding into so many pixels
    min_data_density: float = 0.6  # of the pixels beside padding differ from its value
    max_run_probability: float = 1e-20  # of the constant run on the border, if it were data like those beside it
    min_noise_density: float = 0.5  # of those pixels differ from the next pixel: a smooth background has plateaus
    min_whiteness: float = 0.45  # differences over 1 pixel, relative to 6 pixels: less is a smoothed or enlarged image,
    min_smoothed_contrast: float = 0.25  # whose padding passes for background below this fraction of the peak
    min_plateau_ratio: float = 0.75  # of the contrast 6 to 10 pixels away, which the edge of padding attains at once


PARAMETERS = Parameters()


def find_padding(plane: Array) -> Array | None:
    """Find the constant region at the border that ends abruptly in noisy data. A clipped background fades instead.

    Parameters
    ----------
    plane : (height, width) float32
        Missing pixels are NaN.

    Returns
    -------
    (height, width) bool or None
        None if there is no padding.
    """
    value, run_length = _find_longest_border_run(plane)
    if run_length < PARAMETERS.min_border_px or not math.isfinite(value) or value == np.fmax.reduce(plane, axis=None):
        return None
    is_data = plane != value
    data_fraction = np.count_nonzero(is_data) / is_data.size
    if data_fraction < PARAMETERS.min_data_fraction:
        return None
    margin = PARAMETERS.closing_side_px
    regions = cv2.morphologyEx(
        np.pad(is_data, margin).view(np.uint8), cv2.MORPH_CLOSE, np.ones((margin,) * 2, np.uint8)
    )
    cv2.floodFill(regions, None, (0, 0), (2,))
    is_padding = regions[margin:-margin, margin:-margin] == 2
    if np.count_nonzero(is_padding) < PARAMETERS.min_area_px:
        return None
    distances = cv2.distanceTransform((~is_padding).view(np.uint8), cv2.DIST_C, 3)
    blend_width = PARAMETERS.blend_width_px
    is_edge = (distances >= blend_width) & (distances <= blend_width + 1) & np.isfinite(plane)
    is_interior = (distances >= 6) & (distances <= 10) & np.isfinite(plane)
    if not (is_edge[:, 1:].any() and is_interior.any()):
        return None
    edge_contrast, interior_contrast = (_compute_contrast(plane[mask], value) for mask in (is_edge, is_interior))
    differences = np.abs(np.diff(plane))[is_edge[:, 1:]]
    distant_differences = np.abs(plane[:, 6:] - plane[:, :-6])[is_edge[:, 6:]]
    is_smoothed = np.nansum(differences) < PARAMETERS.min_whiteness * np.nansum(distant_differences)
    if is_smoothed and edge_contrast < PARAMETERS.min_smoothed_contrast * (np.nanmax(plane) - value):
        return None
    data_density = is_data[is_edge].mean()
    is_distinct = edge_contrast > PARAMETERS.min_small_contrast * np.nan_to_num(differences).mean()
    if is_padding.mean() < PARAMETERS.small_area_fraction and not is_distinct:
        return None
    is_abrupt = (
        data_density >= PARAMETERS.min_data_density
        and (1 - data_density) ** run_length < PARAMETERS.max_run_probability
        and (differences != 0).mean() >= PARAMETERS.min_noise_density
        and edge_contrast >= PARAMETERS.min_plateau_ratio * interior_contrast
    )
    return is_padding if is_abrupt else None


def dilate_padding(is_padding: Array) -> Array:
    """Return the (height, width) mask `is_padding` with the pixels that interpolation mixed the padding into."""
    side = 2 * PARAMETERS.blend_width_px + 1
    return np.asarray(cv2.dilate(is_padding.view(np.uint8), np.ones((side, side), np.uint8)) > 0)


def _find_longest_border_run(plane: Array) -> tuple[float, int]:
    """Return the value and the length in pixels of the longest constant run on the border."""
    border = np.concatenate([plane[0], plane[:, -1], plane[-1, ::-1], plane[::-1, 0]])
    starts = np.flatnonzero(np.r_[True, border[1:] != border[:-1], True])
    lengths = np.diff(starts)
    return float(border[starts[lengths.argmax()]]), int(lengths.max())


def _compute_contrast(pixels: Array, value: float) -> float:
    """Return the mean distance of `pixels` from `value`, with the brightest quarter clipped to exclude dendrites."""
    differences = np.abs(pixels - value)
    return float(np.minimum(differences, np.quantile(differences, 0.75)).mean())
