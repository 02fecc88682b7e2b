"""The result of every reader: an image's axes and calibration, and a function that reads its pixels on demand."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.image.series import MAX_FRAME_COUNT, MAX_SIDE_PX
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.axes import make_plane_index, validate_axes

RegionReader = Callable[[tuple[Any, ...]], Array]
"""Takes an integer or `slice(None)` for each axis, and returns that region of the image."""
PlaneIndex = tuple[int, int, int]
"""Frame, slice and channel, from 0."""

MAX_PLANE_COUNT = 5_000_000
_MAX_CHANNEL_COUNT = 512
_MAX_VOXEL_COUNT = 2**30  # of one time point, which is held in memory


@dataclass(frozen=True)
class ReadOptions:
    """The choices that a reader cannot take from the file.

    Attributes
    ----------
    axes : str, optional
        The user's axes. A reader uses them only to select among the layouts that the file allows.
    default_axis : str
        T or Z: the axis of planes that the header does not assign to one.
    position_index : int, optional
        The stage position, scene or series to read, from 0.
    is_legacy : bool
        Return the frames that projects of formats 1 to 3 refer to: in natural order, and with unscanned time points.
    """

    axes: str | None = None
    default_axis: str = "T"
    position_index: int | None = None
    is_legacy: bool = False


@dataclass(frozen=True)
class LazyImage:
    """An image whose pixels stay in its files until they are read.

    Attributes
    ----------
    axes : str
        A letter of TZCYX for each axis of `shape`.
    shape : tuple of int
    dtype : numpy.dtype
    read_region : RegionReader
    pixel_size : tuple of float, optional
        Height and width of a pixel, in µm.
    z_step : float, optional
        In µm.
    times : sequence of float, optional
        Time of each frame, in seconds after `start_time`.
    interval : float, optional
        Seconds between frames. It applies if `times` is absent or invalid.
    start_time : float, optional
        Seconds on a clock that is common to the files of one experiment.
    channel_names : tuple of str
    channel_metadata : tuple of Metadata
        The indicator and the wavelengths of each channel.
    notes : mapping of str to str
        Messages for the user, by the name of a field that is a guess or by another topic.
    axes_ambiguity : str, optional
        The reason why the user must give the axes before the image is analysed.
    is_greyscale : bool
        Whether the file is RGB with equal components, so that no channel has to be chosen.
    files : tuple of Path
        All files that are read.
    position_names : tuple of str
        The names of the stage positions, scenes or series, if there are several.
    position_index : int, optional
        Index into `position_names`. None if the first is a placeholder until the user chooses one.
    read_repeats : callable, optional
        If each plane is the mean of several scans: takes the frame, the slice and the channel, and returns those.
    """

    axes: str
    shape: tuple[int, ...]
    dtype: Any
    read_region: RegionReader
    pixel_size: tuple[float, float] | None = None
    z_step: float | None = None
    times: Sequence[float] | None = None
    interval: float | None = None
    start_time: float | None = None
    channel_names: tuple[str, ...] = ()
    channel_metadata: tuple[Metadata, ...] = ()
    notes: Mapping[str, str] = field(default_factory=dict)
    axes_ambiguity: str | None = None
    is_greyscale: bool = False
    files: tuple[Path, ...] = ()
    position_names: tuple[str, ...] = ()
    position_index: int | None = None
    read_repeats: Callable[[int, int, int], list[Array]] | None = None

    def get_size(self, axis: str) -> int:
        """Return the length of an axis, or 1 if the image has no such axis.

        Parameters
        ----------
        axis : str
            One letter of TZCYX.
        """
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def read_plane(self, frame: int, z: int, channel: int) -> Array:
        """Read one plane.

        Parameters
        ----------
        frame, z, channel : int
            Indices from 0. That of an absent axis is ignored.

        Returns
        -------
        (height, width) array of `dtype`
        """
        return np.asarray(self.read_region(make_plane_index(self.axes, frame, channel, z)), self.dtype)

    def get_frame_times(self) -> Array | None:
        """Return (frame_count,) seconds after `start_time`, or None unless they are finite and strictly increasing."""
        frame_count = self.get_size("T")
        regular_times = np.arange(frame_count) * self.interval if self.interval else None
        for times in (self.times, regular_times):
            is_complete = times is not None and len(times) == frame_count
            if times is not None and is_complete and np.isfinite(times).all() and (np.diff(times) > 0).all():
                return np.asarray(times, float)
        return None

    def get_first_frame_time(self) -> float | None:
        """Return the time of the first frame in seconds, on the clock of `start_time`."""
        if self.start_time is None:
            return None
        offset = self.times[0] if self.times is not None and len(self.times) else 0
        return self.start_time + (offset if math.isfinite(offset) else 0)

    def add_note(self, topic: str, note: str) -> LazyImage:
        """Return a copy with a message for the user.

        Parameters
        ----------
        topic : str
            The name of a field, which marks its value as a guess, or any other key. An earlier note on it is replaced.
        note : str
            A `Message`, if it names an option.
        """
        return replace(self, notes={**self.notes, topic: note})

    def remove_note(self, topic: str) -> LazyImage:
        """Return a copy that has no note on `topic`."""
        return replace(self, notes={key: note for key, note in self.notes.items() if key != topic})

    def relabel_axes(self, axes: str | None, source_name: str) -> LazyImage:
        """Return a copy with other axis letters. The pixels are not transposed.

        Parameters
        ----------
        axes : str or None
            They override the header's. With None the image is returned unchanged.
        source_name : str
            Name of the file, for error messages.

        Raises
        ------
        InputError
            If `axes` is invalid for `shape`.
        """
        if not axes:
            return self
        axes = validate_axes(axes, self.shape, source_name)
        times = self.times if axes.find("T") == self.axes.find("T") else None
        read_repeats = self.read_repeats
        if axes != self.axes and (read_stored_repeats := self.read_repeats):

            def read_repeats(frame: int, z: int, channel: int) -> list[Array]:
                """Read the repeats of the plane that has these indices under the new letters."""
                indices = dict(zip(self.axes, make_plane_index(axes, frame, channel, z), strict=True))
                return read_stored_repeats(*(indices.get(axis, 0) for axis in "TZC")) if axes.endswith("YX") else []

        return replace(self.remove_note("axes"), axes=axes, axes_ambiguity=None, times=times, read_repeats=read_repeats)

    def apply_header_axes(self, axes: str, source_name: str) -> LazyImage:
        """Like `relabel_axes`, but Y and X are transposed to the end unless Y directly precedes X.

        Parameters
        ----------
        axes : str
            The letters that the header gives, in storage order.
        source_name : str
            Name of the file, for error messages.
        """
        if "YX" in axes:
            return self.relabel_axes(axes, source_name)
        output_axes = axes.replace("Y", "").replace("X", "") + "YX"

        def read_region(key: tuple[Any, ...]) -> Array:
            """Read with `key` permuted to storage order, and transpose the result back."""
            index_by_axis = dict(zip(output_axes, key, strict=True))
            sliced_axes = [axis for axis in axes if isinstance(index_by_axis[axis], slice)]
            values = np.asarray(self.read_region(tuple(index_by_axis[axis] for axis in axes)))
            return values.transpose([sliced_axes.index(axis) for axis in output_axes if axis in sliced_axes])

        shape = tuple(self.shape[axes.index(axis)] for axis in output_axes)
        return replace(self, shape=shape, read_region=read_region).relabel_axes(output_axes, source_name)

    def validate_size(self, source_name: str) -> None:
        """Check the shape and the dtype, before any memory is allocated for them.

        Parameters
        ----------
        source_name : str
            Name of the file, for error messages.

        Raises
        ------
        InputError
            If the image is empty, is not real-valued, or exceeds a size limit.
        """
        frame_count, slice_count, channel_count, height, width = map(self.get_size, "TZCYX")
        if min(self.shape) < 1 or np.dtype(self.dtype).kind not in "biuf":
            raise InputError(f"{source_name} holds no grey values: it has shape {self.shape} and type {self.dtype}.")
        if (
            frame_count > MAX_FRAME_COUNT
            or channel_count > _MAX_CHANNEL_COUNT
            or max(height, width) > MAX_SIDE_PX
            or slice_count * height * width > _MAX_VOXEL_COUNT
            or frame_count * slice_count * channel_count > MAX_PLANE_COUNT
        ):
            raise InputError(
                f"{source_name} declares the shape {self.shape} ({self.axes}), which is too large or a damaged header. "
                f"Crop it to at most {MAX_FRAME_COUNT} frames, {MAX_SIDE_PX} pixels a side and 10⁹ voxels a frame."
            )
