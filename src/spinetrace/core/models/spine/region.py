"""The Chan-Vese region term for a spine, which the method `chan-vese` uses in place of the network's term."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.grid import MICRON
from spinetrace.core.levelset.chan_vese import ChanVese, Clutter, Optics, apply_precision
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch


class Parameters(NamedTuple):
    """Each σ is the model error of a pixel. With shot noise alone, the region term would dominate the length term."""

    margin_grid: int = round(1.1 * MICRON)  # about the predicted image
    intensity_sigma: float = 0.16  # as a fraction of the spine's intensity in that pixel
    peak_sigma: float = 0.09  # as a fraction of the spine's peak intensity
    shaft_sigma: float = 0.5  # as a fraction of the shaft's intensity
    clutter: Clutter = Clutter(0.7, 0.16 * MICRON)  # without it, a curve expands to explain out-of-focus background


PARAMETERS = Parameters()


def build_region_term(
    slab: SlabDecomposition, predicted_intensity: Patch, head_grid: Array, other_heads_grid: Array, optics: Optics
) -> ChanVese:
    """Build the region term (Chan and Vese, 2001) in a window about one spine.

    Parameters
    ----------
    slab : SlabDecomposition
        The slab that contains the spine.
    predicted_intensity : Patch
        The spine's predicted image, which sets the window.
    head_grid : (2,) ndarray
        Head position (y, x) on the working grid.
    other_heads_grid : (n, 2) ndarray
        Pixels nearer to one of these than to `head_grid` count as background.
    optics : Optics
        The image formation model.

    Returns
    -------
    ChanVese
    """
    box = predicted_intensity.pad_values(PARAMETERS.margin_grid)
    pixels = np.moveaxis(np.indices(box.values.shape), 0, -1) + np.array([box.top, box.left])
    other_head_distances, _ = KDTree(other_heads_grid).query(pixels)
    is_nearest_head = np.linalg.norm(pixels - head_grid, axis=2) <= other_head_distances + 1
    smoothed_signal = np.maximum(box.crop_image(slab.smoothed_signal), 0)
    shaft_intensity = box.crop_image(slab.shafts.intensity)
    peak_variance = (PARAMETERS.peak_sigma * predicted_intensity.values.max()) ** 2
    spine_variance = (PARAMETERS.intensity_sigma * np.maximum(smoothed_signal - shaft_intensity, 0)) ** 2
    shaft_variance = (PARAMETERS.shaft_sigma * shaft_intensity) ** 2
    variance = slab.noise.dark_variance + slab.noise.gain * smoothed_signal + peak_variance
    variance += spine_variance + shaft_variance
    weights = (box.crop_image(slab.observed) / variance).astype(np.float32)
    image = apply_precision(box.crop_image(slab.residual_image) * is_nearest_head, weights, *PARAMETERS.clutter)
    return ChanVese(weights, image, (box.top, box.left), optics, PARAMETERS.clutter)
