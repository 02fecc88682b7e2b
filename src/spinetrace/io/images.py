"""Opens a series, from files or from an array, for lazy reading by plane."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from spinetrace.core.errors import InputError
from spinetrace.core.image.frame_stack import FrameStack
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.messages import join_messages
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.axes import AxesRequiredError, StagePositionRequiredError, validate_channel
from spinetrace.io.readers import ome, tiff
from spinetrace.io.readers.builders import build_unlabelled_image
from spinetrace.io.readers.directories import read_paths
from spinetrace.io.readers.files import READERS
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions

IMAGE_SUFFIXES = (*READERS, ".xml", ome.COMPANION_SUFFIX)
_EARLIEST_DATE = datetime(1985, 1, 1, tzinfo=UTC)  # an earlier start is a clock that was never set, or a relative time
PixelSize = float | tuple[float, float]
"""µm; (y, x) only if the pixels are not square."""


@dataclass(frozen=True)
class ImageSource:
    """The files of a series, with the options to read them again.

    Attributes
    ----------
    path : Path
        An image file, or a directory of them.
    axes : str or None
        Axis letters that override the header's, as in "TCYX".
    channel : int or None
        Index of the channel to track. Required if there are several.
    additional_paths : tuple[Path, ...]
        Further files, each a time point.
    stage_position : int or None
        Index of the position, scene or series in the files.
    is_legacy : bool
        See `ReadOptions.is_legacy`.
    """

    path: Path
    axes: str | None = None
    channel: int | None = None
    additional_paths: tuple[Path, ...] = ()
    stage_position: int | None = None
    is_legacy: bool = False


@dataclass(frozen=True)
class ImageDescription:
    """Layout and calibration of an image, as its header gives them.

    Attributes
    ----------
    axes : str
        One letter per dimension of `shape`.
    shape : tuple[int, ...]
        Size of each axis.
    pixel_size : PixelSize or None
        In µm. None if unknown.
    z_step : float or None
        Distance between slices, in µm.
    times : list[float] or None
        Seconds from the first frame.
    guessed_fields : tuple[str, ...]
        Names of the fields that the files do not determine.
    notes : tuple[str, ...]
        The reader's assumptions, as sentences for the user.
    channel_names : tuple[str, ...]
        Empty unless every channel has a name.
    stage_positions : tuple[str, ...]
        The name, possibly empty, of each position, scene or series, if there are several.
    stage_position : int or None
        Index of the described position. None, meaning the first, until the user chooses.
    """

    axes: str
    shape: tuple[int, ...]
    pixel_size: PixelSize | None
    z_step: float | None
    times: list[float] | None
    guessed_fields: tuple[str, ...]
    notes: tuple[str, ...]
    channel_names: tuple[str, ...]
    stage_positions: tuple[str, ...] = ()
    stage_position: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values. The keys are public."""
        return {
            "axes": self.axes,
            "shape": list(self.shape),
            "pixel_size": list(self.pixel_size) if isinstance(self.pixel_size, tuple) else self.pixel_size,
            "z_step": self.z_step,
            "times": self.times,
            "guessed": list(self.guessed_fields),
        } | ({"stage_positions": list(self.stage_positions)} if self.stage_positions else {})

    def format_lines(self) -> list[str]:
        """Return one line of text per field, followed by the notes."""
        pixel_size_text = " × ".join(f"{side:.4g}" for side in np.atleast_1d(self.pixel_size or 0))
        texts = {
            "stage_positions": ", ".join(
                f"{index} ({name})" if name else str(index) for index, name in enumerate(self.stage_positions)
            ),
            "axes": self.axes,
            "shape": " × ".join(map(str, self.shape)),
            "channels": ", ".join(f"{index} = {name}" for index, name in enumerate(self.channel_names)),
            "pixel_size": f"{pixel_size_text} µm" if self.pixel_size else "unknown",
            "z_step": "Z" in self.axes and (f"{self.z_step:.4g} µm" if self.z_step else "unknown"),
            "times": f"0 to {self.times[-1]:.7g} s, typically {np.median(np.diff(self.times)):.7g} s apart"
            if self.times
            else "unknown",
        }
        return [
            f"{name.replace('_', ' ').capitalize()}: {text}{' (guessed)' * (name in self.guessed_fields)}"
            for name, text in texts.items()
            if text
        ] + list(self.notes)


@dataclass(frozen=True)
class OpenedImage:
    """An image with a selected channel. Its pixels are read on demand.

    Attributes
    ----------
    frames : FrameStack
        The selected channel: TYX, or TZYX if there are several slices.
    other_channels : dict[int, FrameStack]
        The remaining channels, by index.
    pixel_size : PixelSize or None
        In µm. None if unknown.
    z_step : float or None
        Distance between slices, in µm.
    times : ndarray or None
        (frame_count,) seconds from the first frame.
    note : str or None
        The reader's assumptions, as one message for the user.
    description : ImageDescription
        Layout of the whole image.
    files : tuple[Path, ...]
        Every file that is read. No output may replace them.
    metadata : Metadata
        Acquisition metadata of the selected channel.
    notes_by_topic : Mapping[str, str]
        The sentences of `note`, by the field or topic that each concerns.
    """

    frames: FrameStack
    other_channels: dict[int, FrameStack]
    pixel_size: PixelSize | None
    z_step: float | None
    times: Array | None
    note: str | None
    description: ImageDescription
    files: tuple[Path, ...]
    metadata: Metadata
    notes_by_topic: Mapping[str, str]


def describe_image(source: ImageSource) -> ImageDescription:
    """Return the layout and the calibration of an image, even if its channel or axes are undecided.

    Parameters
    ----------
    source : ImageSource
        Its `channel` is ignored.
    """
    return _describe_lazy_image(_open_lazy_image(source))


def open_image(source: ImageSource) -> OpenedImage:
    """Open image files for lazy reading.

    Parameters
    ----------
    source : ImageSource
        Files and read options.

    Raises
    ------
    InputError
        If the files are unreadable. The subclasses in `io.axes` indicate a missing option.
    """
    return _select_channel(_open_lazy_image(source), source.channel, source.path.name)


def open_array(array: Any, axes: str | None = None, channel: int | None = None, name: str = "The image") -> OpenedImage:
    """Wrap an array as an image, without copying it.

    Parameters
    ----------
    array : Any
        Any object with a shape, a dtype and indexing, such as a numpy, dask or zarr array.
    axes : str or None
        One letter per dimension. The default is YX or TYX for two or three dimensions.
    channel : int or None
        Index of the channel to track.
    name : str
        Subject of error messages.
    """
    shape = tuple(map(int, array.shape))
    axes = axes or {2: "YX", 3: "TYX"}.get(len(shape))
    lazy_image = build_unlabelled_image(name, shape, array.dtype, array.__getitem__)
    lazy_image = lazy_image.relabel_axes(axes, name)
    lazy_image.validate_size(name)
    return _select_channel(lazy_image, channel, name)


def read_tiff_pixel_size(file: tifffile.TiffFile) -> float | None:
    """Return the pixel size in µm, or None if it is unknown.

    Parameters
    ----------
    file : tifffile.TiffFile
        An open TIFF file.

    Raises
    ------
    InputError
        If the pixels are not square.
    """
    pixel_size = _simplify_pixel_size(tiff.read_calibration(file)["pixel_size"])
    if isinstance(pixel_size, tuple):
        raise InputError(
            f"The pixels of {file.filename} are {pixel_size[1]:.3g} × {pixel_size[0]:.3g} µm. "
            "Rescale them to squares first."
        )
    return pixel_size


class _ChannelFrames(FrameStack):
    """One channel of a lazy image, as a TYX or TZYX frame stack."""

    def __init__(self, lazy_image: LazyImage, channel: int) -> None:
        super().__init__(
            tuple(map(lazy_image.get_size, "TZYX" if lazy_image.get_size("Z") > 1 else "TYX")), lazy_image.dtype
        )
        self._lazy_image = lazy_image
        self._channel = channel
        self.has_repeats = lazy_image.read_repeats is not None

    def read_repeats(self, index: int, z: int) -> list[Array]:
        """Return the scans that slice `z` of frame `index` is the mean of, each (height, width)."""
        read_repeats = self._lazy_image.read_repeats
        return read_repeats(index, z, self._channel) if read_repeats else []

    def read_plane(self, index: int, z: int) -> Array:
        """Return slice `z` of frame `index`, (height, width)."""
        return self._lazy_image.read_plane(index, z, self._channel)

    def read_frame(self, index: int) -> Array:
        """Return frame `index`, (height, width) or (slice_count, height, width)."""
        if self.ndim == 3:
            return self.read_plane(index, 0)
        stack = np.empty(self.shape[1:], self.dtype)
        for z in range(len(stack)):
            stack[z] = self.read_plane(index, z)
        return stack


def _open_lazy_image(source: ImageSource) -> LazyImage:
    axes = source.axes and source.axes.strip().upper()
    options = ReadOptions(axes, position_index=source.stage_position, is_legacy=source.is_legacy)
    lazy_image = read_paths([source.path, *source.additional_paths], options).relabel_axes(axes, source.path.name)
    lazy_image.validate_size(source.path.name)
    return lazy_image


def _select_channel(lazy_image: LazyImage, channel: int | None, name: str) -> OpenedImage:
    """Return the image with `channel` selected. Raises if a required option is missing."""
    if lazy_image.position_names and lazy_image.position_index is None:
        raise StagePositionRequiredError(name, len(lazy_image.position_names))
    if lazy_image.axes_ambiguity:
        raise AxesRequiredError(lazy_image.axes_ambiguity, lazy_image.axes)
    selected_channel = 0 if lazy_image.is_greyscale else validate_channel(name, lazy_image.get_size("C"), channel)
    description = _describe_lazy_image(lazy_image)
    return OpenedImage(
        _ChannelFrames(lazy_image, selected_channel),
        {
            index: _ChannelFrames(lazy_image, index)
            for index in range(lazy_image.get_size("C"))
            if index != selected_channel and not lazy_image.is_greyscale
        },
        description.pixel_size,
        description.z_step,
        None if description.times is None else np.array(description.times),
        join_messages(description.notes) or None,
        description,
        lazy_image.files,
        _get_metadata(lazy_image, selected_channel),
        _select_notes(lazy_image),
    )


def _select_notes(lazy_image: LazyImage) -> dict[str, str]:
    """Return the notes, without those on a value that the image does not have."""
    is_relevant = {
        "z_step": lazy_image.get_size("Z") > 1,
        "times": lazy_image.get_size("T") > 1 and lazy_image.get_frame_times() is not None,
    }
    return {topic: note for topic, note in lazy_image.notes.items() if is_relevant.get(topic, True)}


def _get_metadata(lazy_image: LazyImage, channel: int) -> Metadata:
    """Return the metadata of `channel`, with the start time if that is plausible."""
    has_channels = len(lazy_image.channel_metadata) == lazy_image.get_size("C")
    metadata = lazy_image.channel_metadata[channel] if has_channels else Metadata()
    start_timestamp = lazy_image.get_first_frame_time()
    if start_timestamp and _EARLIEST_DATE.timestamp() < start_timestamp < time.time() + 12 * 3600:
        return replace(metadata, start_time=datetime.fromtimestamp(start_timestamp, UTC))
    return metadata


def _describe_lazy_image(lazy_image: LazyImage) -> ImageDescription:
    seconds = lazy_image.get_frame_times()
    channel_names = lazy_image.channel_names
    notes = _select_notes(lazy_image)
    return ImageDescription(
        lazy_image.axes,
        lazy_image.shape,
        _simplify_pixel_size(lazy_image.pixel_size),
        lazy_image.z_step if lazy_image.get_size("Z") > 1 else None,
        None if seconds is None or len(seconds) < 2 else (seconds - seconds[0]).tolist(),
        tuple(name for name in ("axes", "pixel_size", "times", "z_step", "stage_position") if name in notes),
        tuple(notes.values()),
        channel_names if len(channel_names) == lazy_image.get_size("C") and all(channel_names) else (),
        lazy_image.position_names,
        lazy_image.position_index,
    )


def _simplify_pixel_size(size: tuple[float, float] | None) -> PixelSize | None:
    """Return the pixel width alone if the height is within 3% of it."""
    return size[1] if size and math.isclose(*size, rel_tol=0.03) else size
