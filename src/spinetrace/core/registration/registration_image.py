"""The preprocessed image that registration compares, with its cached smoothing levels and gradients."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.measure import block_reduce

from spinetrace.core.image.binned_frame import Plane
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.blur import compute_local_mean
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import select_quantile

STRIDE = 2
"""Grid pixels per pixel of a `RegistrationImage`."""
COARSE_STRIDE = 4
"""Grid pixels per pixel of `RegistrationImage.coarse`, on which the rigid transform is searched."""
FINEST_LEVEL = 2
"""Index of the least smoothed level."""


class Parameters(NamedTuple):
    """Constants of the preprocessing. Lengths are in grid pixels."""

    # Wider structure is out-of-focus background or uneven illumination, which do not move with the tissue.
    high_pass_sigma: float = 0.7 * MICRON
    level_sigmas: tuple[float, ...] = (0.7 * MICRON, 0.4 * MICRON, 0.15 * MICRON)  # coarse to fine
    min_gradient: float = 0.08  # of the largest gradient: flatter pixels do not constrain the displacement
    min_peak_snr: float = 9.0  # in σ of the noise: an image with nothing brighter is blank
    wide_field_side: float = 100 * MICRON  # in a smaller field, empty space never outweighs a dendrite
    empty_block_side: float = 4 * MICRON  # of the blocks that are classified as empty: several of the coarsest pixels
    max_empty_power: float = 3.0  # times the median block's power: noise alone stays below this


PARAMETERS = Parameters()


class RegistrationImage:
    """Downsampled, high-pass filtered image for registration.

    Parameters
    ----------
    contrast : (height, width) float32 array
        The filtered image at every `STRIDE`-th grid pixel. Missing pixels are NaN.

    Attributes
    ----------
    contrast : (height, width) float32 array
    observed : (height, width) bool array
        False at missing pixels, and everywhere if the image is blank.
    """

    def __init__(self, contrast: Array) -> None:
        self.contrast = contrast
        self.observed = np.isfinite(contrast)
        self._blurred_by_level: dict[int, Array] = {}
        self._gradients_by_level: dict[int, Array] = {}

    @classmethod
    def from_plane(cls, plane: Plane) -> RegistrationImage:
        """Downsample and filter a plane. A square-root transform limits the influence of bright pixels.

        Parameters
        ----------
        plane : Plane
            A background-subtracted image on the working grid.
        """
        intensity = np.maximum(plane.smoothed_signal[::STRIDE, ::STRIDE], 0)
        observed = plane.observed[::STRIDE, ::STRIDE]
        intensity_scale = np.float32(max(plane.noise.dark_variance**0.5, 0.05 * select_quantile(intensity, 0.999)))
        compressed = np.sqrt(intensity / intensity_scale + 1)
        contrast = (
            compressed - compute_local_mean(compressed, observed, PARAMETERS.high_pass_sigma / STRIDE)
        ) * observed
        return cls(np.where(observed & _has_structure(plane), _zero_empty_blocks(contrast), np.float32("nan")))

    @property
    def shape(self) -> tuple[int, ...]:
        """(height, width) in grid pixels."""
        return tuple(STRIDE * side for side in self.observed.shape)

    def get_blurred(self, level: int) -> Array:
        """Return the contrast smoothed with a Gaussian. It is computed once for each level.

        Parameters
        ----------
        level : int
            From 0, the most smoothed, to `FINEST_LEVEL`.

        Returns
        -------
        (height, width) float32 array
            NaN at missing pixels.
        """
        if level not in self._blurred_by_level:
            filled = np.where(self.observed, self.contrast, 0)
            blurred = compute_local_mean(filled, self.observed, PARAMETERS.level_sigmas[level] / STRIDE)
            self._blurred_by_level[level] = np.where(self.observed, blurred, np.float32("nan"))
        return self._blurred_by_level[level]

    def get_gradient_samples(self, level: int) -> Array:
        """Return the pixels whose gradient is large enough to constrain a displacement.

        Parameters
        ----------
        level : int
            As in `get_blurred`.

        Returns
        -------
        (n, 5) float64 array
            Columns: y and x in grid pixels, the smoothed contrast, and its y and x derivatives per grid pixel.
        """
        if level not in self._gradients_by_level:
            image = self.get_blurred(level)
            gradient_y, gradient_x = np.gradient(image, STRIDE)
            squared_gradient = np.fmax(gradient_y**2 + gradient_x**2, 0)
            threshold = PARAMETERS.min_gradient**2 * select_quantile(squared_gradient, 0.998)
            pixels = np.nonzero(squared_gradient > threshold)
            self._gradients_by_level[level] = np.column_stack(
                [STRIDE * pixels[0], STRIDE * pixels[1], image[pixels], gradient_y[pixels], gradient_x[pixels]]
            )
        return self._gradients_by_level[level]

    @cached_property
    def power(self) -> float:
        """Sum of squares of the finest level. Always positive."""
        return float(np.nansum(self.get_blurred(FINEST_LEVEL) ** 2)) + 1e-30

    @cached_property
    def blob_response(self) -> Array:
        """(height, width) float32: the smaller eigenvalue of the negated Hessian, clipped at zero.

        It is large on spine heads, where the intensity falls in every direction, and zero along a shaft.
        """
        gradient_y, gradient_x = np.gradient(self.get_blurred(1))
        hessian_yy, hessian_yx = np.gradient(gradient_y)
        _, hessian_xx = np.gradient(gradient_x)
        eigenvalue = -(hessian_yy + hessian_xx) / 2 - np.hypot((hessian_yy - hessian_xx) / 2, hessian_yx)
        return np.asarray(np.maximum(eigenvalue, 0), np.float32)

    @cached_property
    def coarse(self) -> Array:
        """The finest level at every `COARSE_STRIDE`-th grid pixel."""
        step = COARSE_STRIDE // STRIDE
        return np.ascontiguousarray(self.get_blurred(FINEST_LEVEL)[::step, ::step])


def _has_structure(plane: Plane) -> bool:
    """Return whether any pixel of `plane` is significantly brighter than its noise."""
    interior = np.s_[STRIDE:-STRIDE:STRIDE, STRIDE:-STRIDE:STRIDE]
    intensity = plane.smoothed_signal[interior][plane.observed[interior]]
    if not intensity.size:
        return False
    # For Gaussian noise these quantiles are 1σ apart, and both are below any structure.
    lower_quantile = select_quantile(intensity, 0.06)
    upper_quantile = select_quantile(intensity, 0.3)
    return bool(intensity.max() - upper_quantile > PARAMETERS.min_peak_snr * (upper_quantile - lower_quantile))


def _zero_empty_blocks(contrast: Array) -> Array:
    """Zero the empty blocks of a wide, sparse field, whose noise would dominate the correlation."""
    if math.sqrt(contrast.size) * STRIDE < PARAMETERS.wide_field_side:
        return contrast
    block_side = round(PARAMETERS.empty_block_side / STRIDE)
    block_power = block_reduce(contrast**2, block_side, np.mean)
    has_signal = block_power > PARAMETERS.max_empty_power * np.median(block_power)
    is_occupied = ndimage.binary_dilation(has_signal, np.ones((3, 3), bool))
    if not 0 < is_occupied.mean() < 0.5:
        return contrast
    mask = is_occupied.repeat(block_side, 0).repeat(block_side, 1)
    return np.asarray(contrast * mask[: len(contrast), : contrast.shape[1]])
