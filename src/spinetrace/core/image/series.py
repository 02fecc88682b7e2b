"""A calibrated time series."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.corrections.corrector import Corrector
from spinetrace.core.image.corrections.options import CorrectionOptions
from spinetrace.core.image.corrections.record import FrameCorrection
from spinetrace.core.image.grid import GRID_PITCH_UM, Grid
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.image.position import Position
from spinetrace.core.messages import Option
from spinetrace.core.numerics.compiled import Array

MAX_FRAME_COUNT, MAX_SIDE_PX = 100_000, 8192
MAX_SLICE_COUNT, MAX_VOXEL_COUNT = 1000, 1_000_000_000
MAX_STACK_AREA_UM2 = 20_000_000
"""µm² in all the slices of a stack. Memory is proportional to it, as frames are analysed on a grid of fixed pitch."""
_DEFAULT_Z_STEP_UM = 1.0  # the z step of projects that were saved without one
_MAX_STEP_SECONDS = 300.0  # the longest interval that counts as one time step
_SESSION_GAP_SECONDS = 4 * 3600.0  # a longer interval starts a new imaging session
PixelSize = float | Sequence[float]
"""In µm: one for square pixels, or (y, x)."""
PIXEL_SIZE_RANGE_UM = 0.005, 1.0
MIN_FIELD_SIDE_UM, MAX_FIELD_SIDE_UM = 2.0, 1000.0
"""µm: the shortest side, and the side of a square of the largest area."""
_HEAD_WIDTH_UM = 0.6  # of a typical spine


class Series:
    """A calibrated time series whose frames are read on demand. Invalid arguments raise `InputError`.

    Parameters
    ----------
    frames : array-like
        Any object with a TYX, TZYX or YX `shape` that returns a frame when indexed.
    pixel_size : float, (float, float) or None
        In µm. May be None only with `zoom`.
    times : (frames,) float, optional
        Strictly increasing, in seconds.
    zoom : float, optional
        Grid pixels per image pixel, for objects other than spines.
    z_step : float, optional
        Distance between slices in µm.
    other_channels : mapping of int to array-like, optional
        By channel number, each like `frames`.
    metadata : Metadata, optional
        For the NWB export.
    corrections : CorrectionOptions, optional
        By default, every acquisition artifact that is found is corrected.
    correction_records : mapping of int to FrameCorrection, optional
        Earlier estimates of those corrections, by frame index.
    """

    def __init__(
        self,
        frames: Any,
        pixel_size: PixelSize | None,
        times: Sequence[float] | Array | None = None,
        zoom: float | None = None,
        z_step: float | None = None,
        other_channels: Mapping[int, Any] | None = None,
        metadata: Metadata | None = None,
        corrections: CorrectionOptions | None = None,
        correction_records: Mapping[int, FrameCorrection] | None = None,
    ) -> None:
        self.metadata = metadata or Metadata()
        """May be replaced in place, since no analysis depends on it."""
        frames = frames if hasattr(frames, "shape") else np.asarray(frames)
        self.frames = np.asarray(frames)[None] if len(frames.shape) == 2 else frames
        _validate_frames(self.frames)
        self.source_shape = tuple(map(int, self.frames.shape))
        """TYX or TZYX, as given. Label arrays that the user supplies or receives have this shape."""
        self.is_stack = len(self.source_shape) == 4
        """Whether the source has a Z axis, even of length 1."""
        self.slice_count = self.source_shape[1] if self.is_stack else 1
        self.plane_shape = self.source_shape[-2], self.source_shape[-1]
        """(height, width) in pixels."""
        self.shape = self.source_shape[0], self.slice_count, *self.plane_shape
        """Always TZYX: a single-plane series has one slice."""
        self.zoom = zoom
        self.other_channels = other_channels or {}
        self.pixel_sizes = None if zoom and pixel_size is None else _validate_pixel_sizes(pixel_size)
        """(y, x) in µm."""
        self.pixel_size = math.sqrt(math.prod(self.pixel_sizes)) if self.pixel_sizes else None
        """The side of a square of the same area."""
        if zoom:
            grid_pixel_sizes = (zoom * GRID_PITCH_UM,) * 2
        else:
            grid_pixel_sizes = _validate_spine_field(self.pixel_sizes, self.plane_shape, self.slice_count)
        self.grid = Grid(self.plane_shape, grid_pixel_sizes)
        if zoom and self.is_stack:
            raise InputError(
                t"Only spines are followed in z-stacks. Give single planes, or {Option('axes', 'TYX')} for the slices."
            )
        if self.is_stack and z_step is not None and not 0 < z_step < 20:
            raise InputError(f"The z step cannot be {z_step}. Give the distance between slices, in µm.")
        self.given_z_step = z_step
        self.z_step = z_step or _DEFAULT_Z_STEP_UM
        self.corrector = Corrector(
            self.frames,
            None if zoom else self.pixel_sizes,
            self.z_step,
            corrections or CorrectionOptions(),
            correction_records,
        )
        """`frames` has the source's pixels. The analysis, and every position and mask, refer to the corrected ones."""
        self.times = None if times is None else _validate_times(times, len(self))
        """Seconds."""
        self._median_interval = (
            float(np.median(np.diff(self.times))) if self.times is not None and len(self) > 1 else None
        )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def frame_times(self) -> Array:
        """The time of each frame from the first, in `time_unit`."""
        return np.arange(len(self), dtype=float) if self.times is None else (self.times - self.times[0]) / 60

    @property
    def time_unit(self) -> str:
        """The unit of `frame_times`: "min", or "frames" if the times are unknown."""
        return "frames" if self.times is None else "min"

    @property
    def has_physical_grid(self) -> bool:
        """Whether the working grid follows from the pixel size and not from `zoom`, so that limits in µm apply."""
        return not self.zoom

    @property
    def is_coarse(self) -> bool:
        """Whether a typical spine head is less than two pixels wide."""
        return self.has_physical_grid and 2 * max(self.grid.pixel_sizes) > _HEAD_WIDTH_UM

    def recalibrate(self, **changes: Any) -> Series:
        """Return a series with the same frames and another calibration.

        Parameters
        ----------
        **changes
            New values of `pixel_size`, `times`, `zoom`, `z_step`, `metadata` or `corrections`.
        """
        calibration: dict[str, Any] = {
            "pixel_size": self.pixel_sizes,
            "times": self.times,
            "zoom": self.zoom,
            "z_step": self.given_z_step,
            "metadata": self.metadata,
            "corrections": self.corrector.options,
        }
        calibration |= changes
        series = Series(self.frames, **calibration, other_channels=self.other_channels)
        if (series.grid, series.corrector.enabled_names) != (self.grid, self.corrector.enabled_names):
            return series
        records = self.corrector.records
        return Series(self.frames, **calibration, other_channels=self.other_channels, correction_records=records)

    def apply_zoom(self, zoom: float | None) -> Series:
        """Return the series with `zoom`, or `self` if it is unchanged."""
        return self if zoom == self.zoom else self.recalibrate(zoom=zoom)

    def read_frame(self, index: int) -> Array:
        """Read frame `index` without corrections, with shape (slices, height, width) and the dtype of the source."""
        return np.asarray(self.frames[index]).reshape(self.shape[1:])

    def make_position(self, y_px: float, x_px: float, z_slices: float | None) -> Position:
        """Create a position in this series from coordinates that a user or the detector gave.

        Parameters
        ----------
        y_px, x_px : float
            Row and column coordinates in image pixels.
        z_slices : float or None
            Slice coordinate, or None if it is unknown. Ignored in a single-plane series.

        Returns
        -------
        Position
            Not checked against the bounds of the image.
        """
        return Position.from_yx(y_px, x_px, z_slices if self.is_stack else None)

    def convert_to_source(self, frame: int, position: Position) -> Position:
        """Return where a position of the corrected frame lies in the source, for an export.

        Parameters
        ----------
        frame : int
        position : Position
        """
        if not position.has_depth:
            return position
        return self.corrector.get_correction(frame).map_position(position, to_source=True)

    def convert_from_source(self, frame: int, position: Position) -> Position:
        """Return where a position that the user gave in the source lies in the corrected frame.

        Parameters
        ----------
        frame : int
        position : Position
            If it is inside the image, so is the result.
        """
        height, width = self.plane_shape
        is_inside = -0.5 <= position.y_px <= height - 0.5 and -0.5 <= position.x_px <= width - 0.5
        if not (position.has_depth and is_inside and self.corrector.get_correction(frame).slice_shifts_px):
            return position
        moved = self.corrector.get_correction(frame).map_position(position, to_source=False)
        y_px, x_px = np.clip(moved.yx_px, -0.5, (height - 0.5, width - 0.5)).tolist()
        return Position.from_yx(y_px, x_px, position.z_slices)

    def read_plane(self, index: int, z: int, channel: int | None = None) -> Array:
        """Read one corrected (height, width) slice. It has the dtype of the source, unless pixels are missing (NaN).

        Parameters
        ----------
        index, z : int
            Indices of the frame and the slice. `z` is ignored in a single-plane series.
        channel : int, optional
            A key of `other_channels`. By default, the tracked channel.
        """
        frames = self.frames if channel is None else self.other_channels[channel]
        return self.corrector.read_plane(frames, index, z)

    def compute_max_projection(self, index: int, slices: range | None = None) -> Array:
        """Return the (height, width) maximum projection of a frame for display, ignoring NaN.

        Parameters
        ----------
        index : int
            Index of the frame.
        slices : range, optional
            By default, or if empty, all slices.
        """
        return np.asarray(reduce(np.fmax, (self.read_plane(index, z) for z in slices or range(self.slice_count))))

    def get_interval_seconds(self, first: int, second: int) -> float:
        """Return the absolute time between two frames, or 0 if the times are unknown.

        Parameters
        ----------
        first, second : int
            Frame indices, in either order.
        """
        return 0.0 if self.times is None else float(abs(self.times[second] - self.times[first]))

    def is_new_session(self, first: int, second: int) -> bool:
        """Return whether two frames are more than 4 hours apart.

        Parameters
        ----------
        first, second : int
            Frame indices, in either order.
        """
        return self.get_interval_seconds(first, second) > _SESSION_GAP_SECONDS

    @cached_property
    def session_starts(self) -> frozenset[int]:
        """The frames that begin a later imaging session."""
        return frozenset(frame for frame in range(1, len(self)) if self.is_new_session(frame - 1, frame))

    def get_elapsed_steps(self, first: int, second: int) -> float:
        """Return the expected change between two frames, in time steps.

        In a series with intervals of up to 5 minutes, a step is the median interval. Otherwise the number of steps
        is a sublinear power of the elapsed time.

        Parameters
        ----------
        first, second : int
            Frame indices, in either order.

        Returns
        -------
        float
            From 0.25 to 16, or the difference of the indices if the times are unknown.
        """
        if self._median_interval is None:
            return float(abs(second - first))
        seconds = self.get_interval_seconds(first, second)
        interval_count = seconds / self._median_interval if self._median_interval <= _MAX_STEP_SECONDS else 0
        return float(min(max(interval_count, (seconds / _MAX_STEP_SECONDS) ** 0.4, 0.25), 16))

    def require_signal(self) -> None:
        """Raise `InputError` if every frame is constant."""
        for index in range(len(self)):
            frame = self.read_frame(index)
            values = frame[np.isfinite(frame)]
            if values.size and values.min() < values.max():
                return
        raise InputError("The image is blank: no frame has any contrast. Check the file and the channel.")


def _validate_frames(frames: Any) -> None:
    """Raise `InputError` for an unsupported shape or dtype."""
    shape = tuple(frames.shape)
    if len(shape) not in (3, 4) or 0 in shape or min(shape[-2:]) < 4:
        raise InputError(f"The image has shape {shape}. Give one channel as frames × rows × columns (TYX or TZYX).")
    if np.dtype(frames.dtype).kind not in "uifb":
        raise InputError(f"The image holds values of type {frames.dtype}. Give grey values.")
    if len(shape) == 4 and (shape[1] > MAX_SLICE_COUNT or math.prod(shape[1:]) > MAX_VOXEL_COUNT):
        raise InputError(
            f"The image has shape {shape}, over the limit of {MAX_SLICE_COUNT} slices and "
            f"{MAX_VOXEL_COUNT:,} voxels a stack. Crop it first."
        )
    if shape[0] > MAX_FRAME_COUNT or max(shape[-2:]) > MAX_SIDE_PX:
        raise InputError(
            f"The image has shape {shape}, over the limit of {MAX_FRAME_COUNT} frames of {MAX_SIDE_PX} pixels a side. "
            "Crop it first."
        )


def _validate_pixel_sizes(value: PixelSize | None) -> tuple[float, float]:
    if value is None:
        raise InputError(t"The pixel size is not known. Give it in µm, with {Option('pixel_size')}.")
    try:
        y, x = np.broadcast_to(np.asarray(value, float), 2).tolist()
    except TypeError, ValueError:
        y = x = math.nan
    if not (0 < y < math.inf and 0 < x < math.inf):
        raise InputError(f"The pixel size cannot be {value}. Give it in µm: one number, or two for y and x.")
    return y, x


def _validate_spine_field(
    sizes: tuple[float, float] | None, shape: tuple[int, int], slice_count: int
) -> tuple[float, float]:
    """Return `sizes` if the pixel size and the field are within the limits for spines."""
    assert sizes
    for size in sizes:
        if not PIXEL_SIZE_RANGE_UM[0] <= round(size, 4) <= PIXEL_SIZE_RANGE_UM[1]:
            raise InputError(
                f"A pixel size of {size:g} µm cannot show spines. "
                f"Give from {PIXEL_SIZE_RANGE_UM[0]} to {PIXEL_SIZE_RANGE_UM[1]:g} µm."
            )
    height, width = np.multiply(shape, sizes)
    if min(height, width) < MIN_FIELD_SIDE_UM - GRID_PITCH_UM or round(math.sqrt(height * width)) > MAX_FIELD_SIDE_UM:
        raise InputError(
            f"At {size:g} µm a pixel, the field is {height:.1f} × {width:.1f} µm. Check the pixel size and axes, or "
            f"crop: it must be at least {MIN_FIELD_SIDE_UM:g} µm a side, and at most {MAX_FIELD_SIDE_UM:g} µm square."
        )
    if height * width * slice_count > MAX_STACK_AREA_UM2:
        raise InputError(
            f"A stack of {slice_count} slices of {height:.0f} × {width:.0f} µm is over the limit of "
            f"{MAX_STACK_AREA_UM2 / 1e6:g} mm² in all. Crop it to the dendrites, or to their slices."
        )
    return sizes


def _validate_times(times: Sequence[float] | Array, frame_count: int) -> Array:
    seconds = np.asarray(times, float)
    if seconds.shape != (frame_count,):
        raise InputError(f"There are {seconds.size} times for {frame_count} frames. Give one time for each frame.")
    if not (np.isfinite(seconds).all() and (np.diff(seconds) > 0).all()):
        raise InputError("The times do not rise from frame to frame. Check their order.")
    return seconds
