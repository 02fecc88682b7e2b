"""Estimates the intensity that saturation clipped from a head, by extrapolating from its flanks."""

import numpy as np

from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch

_MIN_FLANK_FRACTION = 0.4  # of the saturation level: dimmer pixels are dominated by the neck and the background
_FIT_RADIUS_GRID = 0.9 * MICRON
_MAX_SHAFT_FRACTION = 0.3  # of the saturation level


def estimate_clipped_intensity(slab: SlabDecomposition, coverage: Patch, head_grid: Array) -> Patch:
    """Fit a Gaussian to the unsaturated flanks of a head, by weighted least squares on the log intensity.

    Parameters
    ----------
    slab : SlabDecomposition
        It must have a saturation mask.
    coverage : Patch
        The fraction of each grid pixel that the spine's mask covers.
    head_grid : ndarray, shape (2,)
        The y and x of the head.

    Returns
    -------
    Patch of float32
        The fit minus the recorded intensity at the saturated pixels. 0 elsewhere, or if the fit fails.
    """
    assert slab.saturated is not None
    intensity = coverage.crop_image(slab.residual_image)
    is_saturated = coverage.crop_image(slab.saturated)
    y, x = np.indices(intensity.shape) + np.reshape(
        [coverage.top - head_grid[0], coverage.left - head_grid[1]], (2, 1, 1)
    )
    is_clipped = is_saturated & (coverage.values > 0)
    excess = np.zeros(intensity.shape, np.float32)
    if is_clipped.any():
        saturation_level = coverage.crop_image(slab.signal)[is_clipped].max()
        is_flank = (
            ~is_saturated & (intensity > _MIN_FLANK_FRACTION * saturation_level) & (np.hypot(y, x) < _FIT_RADIUS_GRID)
        )
        is_flank &= coverage.crop_image(slab.shafts.intensity) < _MAX_SHAFT_FRACTION * saturation_level
        design = np.stack([np.ones_like(y), y, x, y * y + x * x], -1)
        if np.count_nonzero(is_flank) > 2 * design.shape[-1]:
            coefficients = np.linalg.lstsq(
                design[is_flank] * intensity[is_flank, None], np.log(intensity[is_flank]) * intensity[is_flank]
            )[0]
            if coefficients[-1] < 0:
                excess[is_clipped] = np.clip(
                    np.exp(design[is_clipped] @ coefficients) - intensity[is_clipped], 0, 2 * saturation_level
                )
    return Patch(coverage.top, coverage.left, excess)
