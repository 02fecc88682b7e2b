"""Resamples a frame to the network's input grid and normalizes its intensity locally."""

import math
from itertools import product

import cv2
import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array

INPUT_PITCH_UM = 0.1  # the pixel size of the network's input
LEVEL_STEP_UM = 1.0  # between the levels, which are the planes that a stack is resampled to
CONTEXT_LEVEL_OFFSETS = np.arange(-2, 3)  # the levels that form the network's input channels
_BLOCK_SIZE_UM = 0.6  # background and scale are estimated from the means of blocks of about a head's size
_BACKGROUND_WINDOW = 7  # in units of three blocks: 12 µm
_BACKGROUND_PERCENTILE = 30
_SCALE_WINDOW = (5, 13, 13)  # levels and blocks: the scale is the maximum within 2 µm axially and 4 µm laterally
_SOMA_WIDTH_BLOCKS = 5  # a structure that is 3 µm wide is not a dendrite
_MIN_SCALE_FRACTION = 0.12  # of the field's brightest dendrites: dimmer structures are not amplified to full scale
_MIN_SCALE_SIGMAS = 6.0  # the same lower limit, in units of a block's noise
_ARCSINH_KNEE = 0.08  # of full scale: the intensity transform is linear below and logarithmic above


class NormalizedImage:
    """A plane or a stack, minus its local background and divided by its local intensity scale.

    As the scale is local, a soma attenuates only structures within a few µm of it.

    Parameters
    ----------
    frame : ndarray, shape (height, width) or (slices, height, width)
        The intensities. NaN pixels are treated as background.
    pixel_sizes : tuple of float
        The pixel size along y and x, in µm.
    z_step : float
        The distance between slices, in µm.

    Attributes
    ----------
    shape : tuple of int
        The height and width of a level on the network's grid, which has the same corners as the frame.
    level_slices : ndarray, shape (levels,)
        The fractional slice index of each level.
    observed : ndarray of uint8, 2D
        1 where any level has data, at the coarser of the frame's and the network's resolution.
    """

    def __init__(self, frame: Array, pixel_sizes: tuple[float, float], z_step: float = LEVEL_STEP_UM) -> None:
        stack = frame.reshape(-1, *frame.shape[-2:])
        extent_um = np.multiply(stack.shape[1:], pixel_sizes)
        self.shape = tuple(np.maximum(np.round(extent_um / INPUT_PITCH_UM), 1).astype(int).tolist())
        level_count = round((len(stack) - 1) * z_step / LEVEL_STEP_UM) + 1
        level_offsets = np.arange(level_count) - (level_count - 1) / 2
        self.level_slices = (len(stack) - 1) / 2 + level_offsets * LEVEL_STEP_UM / z_step
        stored_shape = np.minimum(self.shape, stack.shape[1:])
        thickness = LEVEL_STEP_UM / z_step
        levels = np.stack(
            [_downsample_plane(_resample_level(stack, z, thickness), stored_shape) for z in self.level_slices]
        )
        block_counts = np.clip(np.round(extent_um / _BLOCK_SIZE_UM).astype(int), 1, stored_shape)
        block_means = np.stack([_downsample_plane(level, block_counts) for level in levels])
        background, scale = _estimate_background_and_scale(block_means)
        for level, level_background, level_scale in zip(levels, background, scale, strict=True):
            level -= cv2.resize(level_background, level.shape[::-1])
            level /= cv2.resize(level_scale, level.shape[::-1])
        self.observed = np.isfinite(levels).any(0).astype(np.uint8)
        self._levels = np.nan_to_num(levels, copy=False)
        self._scale = scale
        # The planes of the last window, most of which the window of the next level needs too.
        self._plane_cache: dict[tuple[int, int, int, int, int], Array] = {}

    def __len__(self) -> int:
        return len(self._levels)

    def sample_intensities(self, levels: Array, positions: Array) -> tuple[Array, Array]:
        """Sample the normalized intensity and the local scale at heads.

        Parameters
        ----------
        levels : ndarray of int, shape (n,)
            The level of each head.
        positions : ndarray, shape (n, 2)
            The y and x, in pixels of the network's grid.

        Returns
        -------
        intensities : ndarray, shape (n,)
            The mean of 3 × 3 samples around each head, relative to the local scale.
        scales : ndarray, shape (n,)
            The local scale, in the frame's intensity units.
        """

        def sample_maps(maps: Array, points: Array) -> Array:
            indices = [levels, *(points * maps.shape[1:] / self.shape - 0.5).T]
            return np.asarray(ndimage.map_coordinates(maps, indices, order=1, mode="nearest"))

        samples = [sample_maps(self._levels, positions + offset) for offset in product((-2, 0, 2), repeat=2)]
        return np.mean(samples, axis=0), sample_maps(self._scale, positions)

    def compute_head_means(self, shape: tuple[int, int]) -> Array:
        """Return the normalized intensity, averaged over about the size of a head.

        Parameters
        ----------
        shape : tuple of int
            The height and width to resample each level to. A pixel should be about as large as a head's radius.

        Returns
        -------
        ndarray of float32, shape (levels, height, width)
        """
        resampled = (cv2.resize(level, shape[::-1], interpolation=cv2.INTER_AREA) for level in self._levels)
        return np.stack([cv2.GaussianBlur(level, (0, 0), 1) for level in resampled])

    def extract_window(self, level: int, top: int, left: int, height: int, width: int) -> Array:
        """Extract one input of the network.

        Parameters
        ----------
        level : int
            The central level.
        top, left, height, width : int
            The window, in pixels of the network's grid.

        Returns
        -------
        ndarray, shape (channels, height, width)
            One channel for each of `CONTEXT_LEVEL_OFFSETS`. Pixels outside the frame are 0.
        """
        context_levels = np.clip(level + CONTEXT_LEVEL_OFFSETS, 0, len(self) - 1).tolist()
        keys = [(context_level, top, left, height, width) for context_level in context_levels]
        cache = self._plane_cache
        planes = {key: cache[key] if key in cache else self._extract_plane(*key) for key in set(keys)}
        self._plane_cache = planes  # replaced and never modified, so that threads can share it
        return np.stack([planes[key] for key in keys])

    def _extract_plane(self, level: int, top: int, left: int, height: int, width: int) -> Array:
        """Resample a window of one level to the network's grid, and compress its intensity."""
        y_scale, x_scale = np.divide(self._levels.shape[1:], self.shape)
        matrix = np.array([[x_scale, 0, (left + 0.5) * x_scale - 0.5], [0, y_scale, (top + 0.5) * y_scale - 0.5]])
        plane = cv2.warpAffine(
            self._levels[level], matrix, (width, height), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        )
        return np.asarray(np.arcsinh(plane / _ARCSINH_KNEE) / math.asinh(1 / _ARCSINH_KNEE))


def _resample_level(stack: Array, z_slices: float, thickness_slices: float) -> Array:
    """Average the slices within a level's thickness, or interpolate linearly if the slices are further apart."""
    width = max(thickness_slices, 1.0)
    weights = np.clip((width + 1) / 2 - np.abs(np.arange(len(stack)) - z_slices), 0, 1)
    indices = np.flatnonzero(weights)
    return np.tensordot((weights[indices] / weights.sum()).astype(np.float32), stack[indices].astype(np.float32), 1)


def _downsample_plane(plane: Array, shape: Array) -> Array:
    """Downsample by area averaging. An output pixel is NaN unless more than half of its area is observed."""
    size = int(shape[1]), int(shape[0])
    is_observed = np.isfinite(plane)
    if is_observed.all():
        return np.asarray(cv2.resize(plane, size, interpolation=cv2.INTER_AREA))
    zero_filled = cv2.resize(np.where(is_observed, plane, 0), size, interpolation=cv2.INTER_AREA)
    observed_fraction = cv2.resize(is_observed.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    return np.where(observed_fraction > 0.5, zero_filled / np.maximum(observed_fraction, 0.5), np.nan)


def _estimate_background_and_scale(blocks: Array) -> tuple[Array, Array]:
    """Return the local background and intensity scale, each with the shape of `blocks`: (levels, rows, columns)."""
    is_observed = np.isfinite(blocks)
    fill_value = np.percentile(blocks[is_observed], _BACKGROUND_PERCENTILE) if is_observed.any() else 0
    blocks = np.where(is_observed, blocks, fill_value).astype(np.float32)
    coarse = np.stack([_downsample_plane(level, -(-np.array(level.shape) // 3)) for level in blocks])
    coarse = ndimage.percentile_filter(coarse, _BACKGROUND_PERCENTILE, _BACKGROUND_WINDOW, axes=(1, 2))
    coarse = ndimage.gaussian_filter(coarse, (0, 1, 1))
    background = np.stack([cv2.resize(level, blocks.shape[:0:-1]) for level in coarse])

    signal = blocks - background
    noise_sigma = np.median(np.abs(signal - ndimage.uniform_filter(signal, (1, 3, 3)))) / 0.6745  # from the MAD
    projection = signal.max(0)
    somata = ndimage.maximum_filter(ndimage.minimum_filter(projection, _SOMA_WIDTH_BLOCKS), 3 * _SOMA_WIDTH_BLOCKS)
    dendrite_intensity = np.percentile(projection - somata.clip(0), 99)
    min_scale = max(_MIN_SCALE_FRACTION * dendrite_intensity, _MIN_SCALE_SIGMAS * noise_sigma, 1e-20)
    local_maxima = ndimage.maximum_filter(signal, _SCALE_WINDOW)
    scale = np.exp(ndimage.gaussian_filter(np.log(np.maximum(local_maxima, min_scale)), (1, 3, 3), mode="nearest"))
    return background, scale.astype(np.float32)
