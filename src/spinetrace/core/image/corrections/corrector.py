"""Estimates the corrections of each frame when it is first read, and applies them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from spinetrace.core.image.corrections.options import CORRECTION_NAMES, CorrectionOptions
from spinetrace.core.image.corrections.padding import dilate_padding, find_padding
from spinetrace.core.image.corrections.record import NO_CORRECTION, FrameCorrection
from spinetrace.core.image.corrections.repeat_motion import average_repeats, estimate_repeat_shifts
from spinetrace.core.image.corrections.scan_offset import correlate_lines, estimate_offset, shift_alternate_lines
from spinetrace.core.image.corrections.slice_motion import estimate_slice_shifts
from spinetrace.core.image.corrections.stimulation_light import find_lit_rows
from spinetrace.core.image.corrections.translation import translate_plane
from spinetrace.core.image.frame_stack import FrameStack
from spinetrace.core.image.missing_data import find_observed_pixels, find_true_runs
from spinetrace.core.numerics.compiled import Array

_MIN_SIDE_PX = 16  # a smaller plane has too few pixels for any estimate
_SAMPLE_FRAME_COUNT = 6  # that give the scan offset of a series of planes, any one of which may be too dim
_MAX_SAMPLE_PIXELS = 8_000_000  # in all of them: limits the time
_LIGHT_RADIUS_UM = 1.0  # a lit line is missing in the slices this near, or a head would be summed without its middle


class Corrector:
    """The corrections of one series. Thread-safe: every estimate is a function of the pixels alone.

    Parameters
    ----------
    frames : array-like
        The tracked channel, TYX or TZYX.
    pixel_sizes_um : (float, float) or None
        None for objects other than spines, in which nothing is estimated.
    z_step_um : float
    options : CorrectionOptions
    records : mapping of int to FrameCorrection, optional
        Earlier estimates by frame index, such as those in a project file.
    """

    def __init__(
        self,
        frames: Any,
        pixel_sizes_um: tuple[float, float] | None,
        z_step_um: float,
        options: CorrectionOptions,
        records: Mapping[int, FrameCorrection] | None = None,
    ) -> None:
        self.options = options
        self._frames = frames
        self._is_stack = len(frames.shape) == 4
        self._slice_count = frames.shape[1] if self._is_stack else 1
        self._pixel_sizes_um = pixel_sizes_um or (1.0, 1.0)
        self._z_step_um = z_step_um
        is_estimable = pixel_sizes_um is not None and min(frames.shape[-2:]) >= _MIN_SIDE_PX
        self.enabled_names = frozenset(CORRECTION_NAMES if is_estimable else ()) - options.skipped
        """The corrections that are estimated."""
        self._records = dict(records or {})

    @property
    def records(self) -> dict[int, FrameCorrection]:
        """A copy of the estimates so far, by frame index."""
        return self._records.copy()

    def get_correction(self, index: int) -> FrameCorrection:
        """Return the correction of frame `index`, estimating it if necessary. An index out of range has none."""
        if not self.enabled_names or not 0 <= index < self._frames.shape[0] or index in self.options.omitted_frames:
            return NO_CORRECTION
        return self._records.get(index) or self._estimate_correction(index, self._read_source_planes(index))

    def read_planes(self, index: int) -> list[Array]:
        """Return the corrected slices of frame `index`, as `read_plane` does. Reads the source only once."""
        planes = self._read_source_planes(index)
        if self.enabled_names and index not in self._records and index not in self.options.omitted_frames:
            self._estimate_correction(index, planes)
        return [self._correct_plane(self._frames, index, z, plane) for z, plane in enumerate(planes)]

    def read_plane(self, frames: Any, index: int, z: int) -> Array:
        """Read and correct one slice.

        Parameters
        ----------
        frames : array-like
            The tracked channel, or another. The pixels of all channels move alike.
        index, z : int
            Indices of the frame and the slice. `z` is ignored in a single-plane series.

        Returns
        -------
        (height, width) array
            The source's own pixels if nothing applies. Missing pixels are NaN, which makes the dtype float32.
        """
        z = z if self._is_stack else 0
        return self._correct_plane(frames, index, z, self._read_source_plane(frames, index, z))

    def _read_source_plane(self, frames: Any, index: int, z: int) -> Array:
        return np.asarray(frames[index, z] if self._is_stack else frames[index])

    def _read_source_planes(self, index: int) -> list[Array]:
        return [self._read_source_plane(self._frames, index, z) for z in range(self._slice_count)]

    def _correct_plane(self, frames: Any, index: int, z: int, plane: Array) -> Array:
        """Apply the frame's correction to `plane`, which was read from `frames`."""
        if index in self.options.omitted_frames:
            return np.full(plane.shape, np.nan, np.float32)
        correction = self.get_correction(index)
        if correction == NO_CORRECTION:
            return plane
        if z in correction.padded_slices:
            is_tracked_channel = frames is self._frames
            plane = self._mask_padding(
                plane, plane if is_tracked_channel else self._read_source_plane(self._frames, index, z)
            )
        plane = shift_alternate_lines(plane, correction.scan_offset_px)
        repeat_shifts = dict(correction.repeat_shifts_px).get(z)
        if repeat_shifts and (repeats := _read_repeats(frames, index, z, correction.scan_offset_px)):
            plane = average_repeats(repeats, repeat_shifts)
        if (shift := correction.get_slice_shift(z)).any():
            plane = translate_plane(plane.astype(np.float32), -shift, np.nan)
        radius_slices = math.ceil(_LIGHT_RADIUS_UM / self._z_step_um)
        if bands := [band for band in correction.lit_rows if abs(band[0] - z) <= radius_slices]:
            plane = plane.astype(np.float32)
            for lit_slice, start, stop in bands:
                row_shift = correction.get_slice_shift(lit_slice)[0]
                plane[max(start - row_shift, 0) : max(stop - row_shift, 0)] = np.nan
        return plane

    def _mask_padding(self, plane: Array, tracked_plane: Array) -> Array:
        """Return `plane` with NaN on the padding of the tracked channel's `tracked_plane`."""
        pixels = tracked_plane.astype(np.float32)
        is_padding = find_padding(pixels)
        if is_padding is None:
            return plane
        if not self._is_stack:
            # The analysis of a plane masks whole rows and columns itself, with the ringing of compression beside them.
            is_observed = find_observed_pixels(pixels, math.sqrt(math.prod(self._pixel_sizes_um)))
            if not (is_padding & is_observed).any():
                return plane
            if not is_observed.all() and is_observed.mean() > 0.5:
                return np.where(dilate_padding(is_padding) | ~is_observed, np.float32(np.nan), plane.astype(np.float32))
        return np.where(dilate_padding(is_padding), np.float32(np.nan), plane.astype(np.float32))

    def _estimate_correction(self, index: int, source_planes: list[Array]) -> FrameCorrection:
        """Estimate and cache the corrections of a frame, each from the result of those before it."""
        planes, correction = self._estimate_padding(source_planes)
        if "scan-offset" in self.enabled_names:
            correlations = correlate_lines(planes, self._pixel_sizes_um[1])
            correction = replace(correction, scan_offset_px=estimate_offset(correlations, self._series_offset_px))
        repeat_shifts = []
        for z in range(len(planes)):
            if correction.scan_offset_px:
                planes[z] = shift_alternate_lines(planes[z], correction.scan_offset_px)
            if "repeat-motion" in self.enabled_names:
                repeats = _read_repeats(self._frames, index, z, correction.scan_offset_px)
                if len(repeats) > 1 and (shifts := estimate_repeat_shifts(repeats, self._pixel_sizes_um)):
                    planes[z] = average_repeats(repeats, shifts)
                    repeat_shifts.append((z, shifts))
        correction = replace(correction, repeat_shifts_px=tuple(repeat_shifts))
        if "stimulation-light" in self.enabled_names:
            is_lit = find_lit_rows(planes, self._pixel_sizes_um)
            planes[is_lit] = np.nan
            bands = [(z, start, stop) for z, rows in enumerate(is_lit) for start, stop in find_true_runs(rows)]
            correction = replace(correction, lit_rows=tuple(bands))
        if "slice-motion" in self.enabled_names:
            slice_shifts = estimate_slice_shifts(planes, self._pixel_sizes_um, self._z_step_um)
            if slice_shifts is not None:
                correction = replace(correction, slice_shifts_px=tuple(map(tuple, slice_shifts.round(2).tolist())))
        return self._records.setdefault(index, NO_CORRECTION if correction == NO_CORRECTION else correction)

    def _estimate_padding(self, source_planes: list[Array]) -> tuple[Array, FrameCorrection]:
        """Return a (slices, height, width) float32 copy with NaN on the padding, and the record of that padding."""
        planes = np.array(source_planes, np.float32)
        if source_planes[0].dtype.kind == "f":
            planes[np.isinf(planes)] = np.nan
        fractions = {}
        for z, plane in enumerate(planes if "padding" in self.enabled_names else ()):
            if (is_padding := find_padding(plane)) is not None:
                plane[dilate_padding(is_padding)] = np.nan
                fractions[z] = float(is_padding.mean())
        fraction = round(sum(fractions.values()) / len(planes), 5)
        return planes, FrameCorrection(padded_slices=tuple(fractions), padding_fraction=fraction)

    @cached_property
    def _series_offset_px(self) -> float:
        """The scan offset of a frame with no clear evidence of its own. A stack has enough lines to need none."""
        frame_count, *frame_shape = self._frames.shape
        sample_count = min(frame_count, _SAMPLE_FRAME_COUNT, _MAX_SAMPLE_PIXELS // math.prod(frame_shape))
        if self._slice_count > 1 or sample_count < 2:
            return 0.0
        correlations = [
            correlate_lines(self._estimate_padding(self._read_source_planes(index))[0], self._pixel_sizes_um[1])
            for index in np.linspace(0, frame_count - 1, sample_count).round().astype(int).tolist()
        ]
        return estimate_offset(np.vstack(correlations))


def _read_repeats(frames: Any, index: int, z: int, scan_offset_px: float) -> list[Array]:
    """Return the float32 scans that a slice is the mean of, without their scan offset. Empty if there are none."""
    repeats = frames.read_repeats(index, z) if isinstance(frames, FrameStack) else []
    return [shift_alternate_lines(repeat.astype(np.float32), scan_offset_px) for repeat in repeats]
