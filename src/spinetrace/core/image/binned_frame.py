"""One frame on the working grid: a single plane, or a z-stack analysed in slabs."""

import math
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from spinetrace.core.image.background import NoiseModel, estimate_background, estimate_noise
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.missing_data import find_observed_pixels, find_saturated_rows
from spinetrace.core.image.segmentation import SliceExtent
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.blur import blur_image, compute_edge_weights, compute_local_mean
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch

SLAB_HALF_THICKNESS_UM = 2.0
"""On each side of the centre of a slab, so that it includes a spine and its parent shaft."""
COARSE_STRIDE = 4
"""Grid pixels per pixel of `BinnedFrame.coarse_stack`."""
_SLAB_STEP_UM = 1.0  # between the centres of slabs
_HEAD_RADIUS = round(0.25 * MICRON)  # half the side of the window whose z profile gives the depth of a head
_FOCUS_SIGMA_UM = 1.2  # scale of the depth search around an expected depth
_SMOOTHING_SIGMA = 0.13 * MICRON  # narrower than the PSF of any microscope
_MIN_SATURATED_PIXELS = 8  # pixels at the maximum value that indicate clipping; noise alone gives one or two


class Plane(NamedTuple):
    """A 2D image on the working grid, in the grey values of the source. Arrays are (height, width).

    Attributes
    ----------
    signal, smoothed_signal : float32
        Intensity less the background, 0 where data are missing; and a slightly smoothed copy.
    background : float32
        Including the offset of the detector.
    observed : bool
        False where data are missing.
    saturated : bool or None
        The pixels that the detector clipped, or None if there are none.
    noise : NoiseModel
        Of `signal`.
    smoothing_sigma : float
        σ of the Gaussian filter that was already applied to `signal`, in grid pixels.
    """

    signal: Array
    smoothed_signal: Array
    background: Array
    observed: Array
    saturated: Array | None
    noise: NoiseModel
    smoothing_sigma: float = 0.0

    @classmethod
    def from_image(cls, image: Array, observed: Array, saturated: Array | None = None, offset: float = 0.0) -> Plane:
        """Estimate the background and the noise of a binned image.

        Parameters
        ----------
        image : (height, width) float32
            Intensity on the working grid.
        observed, saturated : (height, width) bool
            As the attributes. `saturated` is optional.
        offset : float
            The constant that was already subtracted from `image`.
        """
        background = estimate_background(image, observed)
        signal = (image - background) * observed
        smoothed_signal = compute_local_mean(signal, observed, _SMOOTHING_SIGMA)
        noise = estimate_noise(signal, smoothed_signal, observed)
        return cls(signal, smoothed_signal, background + np.float32(offset), observed, saturated, noise)


class BinnedFrame:
    """All slices of one frame, binned to the working grid. It depends on no other frame.

    Parameters
    ----------
    series : Series
        The source of the pixels.
    index : int
        Index of the frame.
    missing_rows : (height,) bool, optional
        Rows of the working grid that are known to be corrupt.
    """

    def __init__(self, series: Series, index: int, missing_rows: Array | None = None) -> None:
        self.series = series
        self.index = index
        self.z_step = series.z_step
        self.is_stack = series.is_stack
        self.source_planes = series.corrector.read_planes(index)
        """The corrected slices, at the resolution of the source."""
        images, observed, self._saturated, self._offsets = zip(
            *(_bin_plane(plane, series) for plane in self.source_planes), strict=True
        )
        self._images = np.stack(images)
        self._observed = np.stack(observed)
        if missing_rows is not None:
            self._images[:, missing_rows] = 0
            self._observed[:, missing_rows] = False
        self._slab_stride = max(round(_SLAB_STEP_UM / self.z_step), 1)

    @cached_property
    def sum_projection(self) -> Plane:
        """The sum of all slices."""
        return self._sum_slices(np.ones(len(self._images), np.float32))

    @cached_property
    def registration_plane(self) -> Plane:
        """The image for registration and tracing. For a stack, the maximum projection: the sum has less contrast."""
        return self.compute_max_projection() if self.is_stack else self.sum_projection

    def compute_max_projection(self, voxel_mask: Array | None = None) -> Plane:
        """Return the maximum projection of the smoothed slices, each less its median.

        Parameters
        ----------
        voxel_mask : (slices, height, width) bool, optional
            The voxels to include. By default, all.
        """
        slices = (
            blur_image(
                (image - is_observed * baseline) * (1 if voxel_mask is None else voxel_mask[z]), _SMOOTHING_SIGMA
            )
            for z, (image, is_observed, baseline) in enumerate(
                zip(self._images, self._observed, self._slice_baselines, strict=True)
            )
        )
        edge_weights = compute_edge_weights(len(self._images[0]), self._images.shape[2], _SMOOTHING_SIGMA)
        projection = reduce(np.maximum, slices) / edge_weights
        return Plane.from_image(projection, self.sum_projection.observed)._replace(smoothing_sigma=_SMOOTHING_SIGMA)

    def get_slab_index(self, z: float) -> int:
        """Return the index of the slab nearest to depth `z`, in slices."""
        return round(min(max(z, 0), len(self._images) - 1) / self._slab_stride)

    def get_slab_centre(self, z: float) -> int:
        """Return the central slice of the slab nearest to depth `z`, in slices."""
        return self.get_slab_index(z) * self._slab_stride

    def compute_slab(self, z: float) -> Plane:
        """Return the weighted sum of the slices of the nearest slab.

        Parameters
        ----------
        z : float
            Depth in slices. Ignored for a single plane.
        """
        return self._sum_slices(self._compute_slab_weights(z)) if self.is_stack else self.sum_projection

    def get_slab_thickness(self, z: float) -> float:
        """Return the thickness in slices of the slab nearest to depth `z`."""
        return float(self._compute_slab_weights(z).sum()) if self.is_stack else 1.0

    def compute_channel_signal(self, channel: int, z: float | None, observed: Array) -> Array:
        """Sum a slab of another channel and subtract its background.

        Parameters
        ----------
        channel : int
            A key of `Series.other_channels`.
        z : float or None
            Depth of the slab in slices. None sums all slices.
        observed : (height, width) bool
            False where data are missing.

        Returns
        -------
        (height, width) float32
            0 where data are missing.
        """
        series = self.series
        weights = np.ones(len(self._images), np.float32) if z is None else self._compute_slab_weights(z)
        planes = (
            weights[slice_index]
            * series.grid.bin_image(_fill_missing_pixels(series.read_plane(self.index, slice_index, channel)))
            for slice_index in np.flatnonzero(weights).tolist()
        )
        image = reduce(np.add, planes)
        return np.asarray((image - estimate_background(image, observed)) * observed)

    def is_depth_in_range(self, position_grid: Array, z: float, margin: float = 0.0) -> bool:
        """Return whether the observed slices at a position span a depth. Always True for a single plane.

        Parameters
        ----------
        position_grid : (2,) float
            (y, x) in grid pixels.
        z : float
            Depth in slices.
        margin : float
            Tolerance in slices.
        """
        if not self.is_stack:
            return True
        observed_slices = np.flatnonzero(self._average_window(self._observed, position_grid) > 0.5)
        return bool(len(observed_slices) and observed_slices[0] - margin <= z <= observed_slices[-1] + margin)

    def estimate_peak_depth(self, position_grid: Array, expected_z: float | None) -> float:
        """Estimate the depth of a peak of the z profile, as its centroid above half maximum.

        Parameters
        ----------
        position_grid : (2,) float
            (y, x) in grid pixels.
        expected_z : float or None
            Favours the peak near this depth, in slices. None selects the highest peak.

        Returns
        -------
        float
            Depth in slices. 0 for a single plane.
        """
        if not self.is_stack:
            return 0.0
        profile = self._compute_z_profile(position_grid)
        slices = np.arange(len(self._images))
        if expected_z is not None:
            profile = profile * np.exp(-0.25 * ((slices - expected_z) * self.z_step / _FOCUS_SIGMA_UM) ** 2)
        peak = int(profile.argmax())
        is_near_peak = np.abs(slices - peak) * self.z_step <= max(1.5, self.z_step)
        weights = np.maximum(profile - 0.5 * profile[peak], 0) * is_near_peak
        if not weights.any():
            return expected_z or 0.0
        return float(weights @ slices / weights.sum())

    def estimate_depth_extent(self, position_grid: Array, z: float) -> SliceExtent | None:
        """Find the contiguous slices that exceed half the intensity of a head.

        Parameters
        ----------
        position_grid : (2,) float
            (y, x) in grid pixels.
        z : float
            Depth in slices.

        Returns
        -------
        SliceExtent or None
            None for a single plane.
        """
        if not self.is_stack:
            return None
        profile = self._compute_z_profile(position_grid)
        radius_slices = max(int(SLAB_HALF_THICKNESS_UM / self.z_step), 1)
        centre = first = last = int(np.clip(round(z), 0, len(profile) - 1))
        while first > max(centre - radius_slices, 0) and profile[first - 1] > 0.5 * profile[centre]:
            first -= 1
        while last < min(centre + radius_slices, len(profile) - 1) and profile[last + 1] > 0.5 * profile[centre]:
            last += 1
        return SliceExtent(z, first, last)

    def crop_stack(self, box: Patch, z: float, radius_um: float) -> tuple[int, Array, Array]:
        """Crop the slices around a depth.

        Parameters
        ----------
        box : Patch
            The region, on the working grid.
        z : float
            Depth in slices.
        radius_um : float
            Maximum distance of a slice from `z`.

        Returns
        -------
        first_slice : int
            Index of the first cropped slice.
        intensity, observed : (slices, rows, columns) float32
            The intensity is less each slice's median. Both are 0 where data are missing.
        """
        last = len(self._images) - 1
        radius_slices = max(radius_um / self.z_step, 0.5)
        first = min(max(math.ceil(z - radius_slices), 0), last)
        stop = min(max(math.floor(z + radius_slices), 0), last) + 1
        intensity, observed = np.zeros((2, stop - first, *box.values.shape), np.float32)
        if intersection := box.find_intersection(self._images[0]):
            box_window, image_window = intersection
            observed[:, *box_window] = self._observed[first:stop, *image_window]
            baselines = self._slice_baselines[first:stop, None, None]
            intensity[:, *box_window] = self._images[first:stop, *image_window] - baselines
            intensity *= observed
        return first, intensity, observed

    def sample_along_line(self, line: Array, voxel_mask: Array | None = None) -> Array:
        """Sample every slice at the grid pixels nearest to a polyline.

        Parameters
        ----------
        line : (points, 2) float
            (y, x) in grid pixels.
        voxel_mask : (slices, height, width) bool, optional
            The voxels to include. By default, all.

        Returns
        -------
        (slices, points) float32
            Intensity less each slice's median.
        """
        rows, columns = np.clip(np.round(line).astype(int), 0, np.subtract(self._images.shape[1:], 1)).T
        intensity = self._images[:, rows, columns] - self._observed[:, rows, columns] * self._slice_baselines[:, None]
        return np.asarray(intensity if voxel_mask is None else intensity * voxel_mask[:, rows, columns])

    @cached_property
    def coarse_stack(self) -> Array:
        """The downsampled, square-root transformed stack for registration in z. Missing voxels are NaN."""
        slice_count, row_count, column_count = self._images.shape
        shape = slice_count, row_count // COARSE_STRIDE, COARSE_STRIDE, column_count // COARSE_STRIDE, COARSE_STRIDE
        intensity, coverage = (
            stack[:, : shape[1] * COARSE_STRIDE, : shape[3] * COARSE_STRIDE].reshape(shape).mean((2, 4), np.float32)
            for stack in (self._images, self._observed)
        )
        intensity = np.maximum(intensity - self._slice_baselines[:, None, None], 0)
        return np.asarray(
            np.where(
                coverage > 0.9, np.sqrt(intensity + 0.03 * intensity.max()) - math.sqrt(0.03 * intensity.max()), np.nan
            )
        )

    @cached_property
    def _slice_baselines(self) -> Array:
        """The median intensity of each slice."""
        pairs = zip(self._images[:, ::3, ::3], self._observed[:, ::3, ::3], strict=True)
        return np.array(
            [np.median(image[is_observed]) if is_observed.any() else 0 for image, is_observed in pairs], np.float32
        )

    def _compute_z_profile(self, position_grid: Array) -> Array:
        """Return the intensity above the baseline in each slice, around `position_grid`."""
        coverage = self._average_window(self._observed, position_grid)
        return np.asarray(
            np.maximum(self._average_window(self._images, position_grid) - coverage * self._slice_baselines, 0)
        )

    def _average_window(self, stack: Array, position_grid: Array) -> Array:
        """Return the mean of each slice of `stack` in a head-sized window."""
        y, x = (
            int(np.clip(round(coordinate), 0, side - 1))
            for coordinate, side in zip(position_grid, stack.shape[1:], strict=True)
        )
        return np.asarray(
            stack[
                :, max(y - _HEAD_RADIUS, 0) : y + _HEAD_RADIUS + 1, max(x - _HEAD_RADIUS, 0) : x + _HEAD_RADIUS + 1
            ].mean((1, 2))
        )

    def _compute_slab_weights(self, z: float) -> Array:
        distances = np.abs(np.arange(len(self._images)) - self.get_slab_centre(z))
        return np.asarray(np.clip(SLAB_HALF_THICKNESS_UM / self.z_step + 0.5 - distances, 0, 1), np.float32)

    def _sum_slices(self, weights: Array) -> Plane:
        """Return the weighted sum of slices. A mean would overestimate a slab that the edge of the stack truncates."""
        slice_indices = np.flatnonzero(weights)
        image = self._images[slice_indices[0]]
        observed = self._observed[slice_indices[0]]
        offset = weights @ self._offsets
        if len(slice_indices) > 1:
            span = slice(slice_indices[0], slice_indices[-1] + 1)
            baselines = weights[slice_indices] * self._slice_baselines[slice_indices]
            coverage, baseline_image = np.tensordot(np.stack([weights[span], baselines]), self._observed[span], 1)
            image = np.tensordot(weights[span], self._images[span], 1) - baseline_image
            observed = coverage > 0.75 * coverage.max()
            offset += baselines.sum()
        saturation_masks = [mask for z in slice_indices if (mask := self._saturated[z]) is not None]
        saturated = np.any(saturation_masks, axis=0) if saturation_masks else None
        return Plane.from_image(image, observed, saturated, offset)


def _fill_missing_pixels(plane: Array) -> Array:
    """Return a float32 copy with the median in place of NaN, so that the baseline of a sum of slices stays even."""
    pixels = plane.astype(np.float32)
    is_finite = np.isfinite(pixels)
    if not is_finite.all():
        pixels[~is_finite] = np.median(pixels[is_finite]) if is_finite.any() else 0
    return pixels


def _bin_plane(frame: Array, series: Series) -> tuple[Array, Array, Array | None, float]:
    """Return the binned intensity, the observed mask, the saturation mask and the subtracted offset."""
    grid = series.grid
    pixels = np.array(frame, dtype=np.float32)
    is_observed = np.isfinite(pixels)
    # Exact for integers, so that signed and unsigned copies of a frame give identical results.
    finite_pixels = pixels if is_observed.all() else pixels[is_observed]
    offset = float(finite_pixels.min()) if is_observed.any() else 0.0
    pixels -= offset
    saturated_rows = find_saturated_rows(pixels, grid.pixel_sizes[1])
    if saturated_rows is not None and series.corrector.options.masks_flashes:
        pixels[saturated_rows] = np.nan
        is_observed[saturated_rows] = False
    # Most slices of a stack are nearly empty, which does not indicate missing lines.
    if not series.is_stack:
        is_observed = find_observed_pixels(pixels, grid.pixel_size)
    if is_observed.all():
        image = grid.bin_image(pixels)
        max_value = pixels.max()
        observed = np.full(image.shape, max_value > 0)
    else:
        masked_pixels = np.where(is_observed, pixels, np.float32(0))
        image = grid.bin_image(masked_pixels)
        max_value = masked_pixels.max()
        observed = grid.bin_image(is_observed.astype(np.float32)) > 0.999
    is_max = pixels == (max_value or np.nan)
    is_clipped = (
        _MIN_SATURATED_PIXELS <= np.count_nonzero(is_max) < 0.5 * is_max.size and (is_max[:, 1:] & is_max[:, :-1]).any()
    )
    saturated = grid.bin_image(is_max.astype(np.float32)) > 0.3 if is_clipped else None
    return image * observed, observed, saturated, offset
