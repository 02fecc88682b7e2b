"""The steps that the readers have in common when they build a `LazyImage`."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Message, Option
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.axes import StagePositionRequiredError, infer_axes
from spinetrace.io.readers.lazy_image import LazyImage, PlaneIndex, RegionReader


def build_unlabelled_image(
    source_name: str, shape: tuple[int, ...], dtype: Any, read_region: RegionReader
) -> LazyImage:
    """Build an image whose axes are guessed from its shape, and are marked as ambiguous.

    Parameters
    ----------
    source_name : str
        Name of the file, for messages.
    shape : tuple of int
    dtype : numpy.dtype
    read_region : RegionReader

    Raises
    ------
    InputError
        Unless `shape` has 2 to 5 axes.
    """
    if not 2 <= len(shape) <= 5:
        raise InputError(
            f"{source_name} has shape {shape}. Give rows and columns, with at most time, slices and channels."
        )
    note = f"{source_name} has shape {shape} and does not name its axes."
    return LazyImage(infer_axes(shape), shape, dtype, read_region, notes={"axes": note}, axes_ambiguity=note)


def make_region_reader(
    outer_ndim: int, read_page: Callable[[tuple[int, ...]], Array], shape: tuple[int, ...]
) -> RegionReader:
    """Adapt a function that reads whole pages to the `RegionReader` interface.

    Parameters
    ----------
    outer_ndim : int
        Number of leading axes that select a page.
    read_page : callable
        Takes an index on each of those axes, and returns an array of `shape[outer_ndim:]`.
    shape : tuple of int
        Of the whole image.
    """
    outer_shape = shape[:outer_ndim]

    def read_region(key: tuple[Any, ...]) -> Array:
        """Stack the requested region of each page that `key` selects."""
        outer_key, page_key = key[:outer_ndim], key[outer_ndim:]
        if not any(isinstance(index, slice) for index in outer_key):
            return np.asarray(read_page(outer_key)[page_key])
        page_indices = np.arange(math.prod(outer_shape)).reshape(outer_shape)[outer_key]
        regions = [
            read_page(tuple(map(int, np.unravel_index(page_index, outer_shape))))[page_key]
            for page_index in page_indices.flat
        ]
        return np.reshape(regions, page_indices.shape + np.shape(regions[0]))

    return read_region


def build_from_planes(
    sizes: Mapping[str, int], dtype: Any, read_plane: Callable[[int, int, int], Array], **metadata: Any
) -> LazyImage:
    """Build an image from a function that reads any one of its planes.

    Parameters
    ----------
    sizes : mapping of str to int
        Length by axis letter, in the order of the axes. T, Z and C are omitted from the image if their length is 1.
    dtype : numpy.dtype
    read_plane : callable
        Takes a frame, a slice and a channel, and returns a (height, width) array.
    **metadata
        Further fields of `LazyImage`.
    """
    outer_axes = "".join(axis for axis, size in sizes.items() if axis in "TZC" and size != 1)
    shape = tuple(int(sizes[axis]) for axis in outer_axes + "YX")

    def read_page(index: tuple[int, ...]) -> Array:
        """Read the plane at `index` on `outer_axes`."""
        return read_plane(*(index[outer_axes.index(axis)] if axis in outer_axes else 0 for axis in "TZC"))

    return LazyImage(outer_axes + "YX", shape, dtype, make_region_reader(len(outer_axes), read_page, shape), **metadata)


def build_from_plane_table[Location](
    source_name: str,
    plane_table: Mapping[PlaneIndex, Location],
    read_location: Callable[[Location], Array],
    plane_shape: Sequence[int],
    dtype: Any,
    planned_frame_count: int = 0,
    **metadata: Any,
) -> LazyImage:
    """Build an image from a table of the planes that a file contains. An incomplete last time point is omitted.

    Parameters
    ----------
    source_name : str
        Name of the file, for messages.
    plane_table : mapping of PlaneIndex to Location
        Where each plane is stored, in any form that `read_location` accepts.
    read_location : callable
        Returns the array of `plane_shape` at a location.
    plane_shape : sequence of int
        Height and width.
    dtype : numpy.dtype
    planned_frame_count : int
        Number of time points that the header declares. If fewer exist, the image gets a note.
    **metadata
        Further fields of `LazyImage`.

    Raises
    ------
    InputError
        If a plane of the first time point, or of any but the last, is missing.
    """
    frame_count, slice_count, channel_count = (max(indices) + 1 for indices in zip(*plane_table, strict=True))
    expected_indices = itertools.product(range(frame_count), range(slice_count), range(channel_count))
    missing_index = next((index for index in expected_indices if index not in plane_table), None)
    notes = dict(metadata.pop("notes", {}))
    if missing_index:
        frame, z, channel = missing_index
        if not 0 < frame == frame_count - 1:
            raise InputError(
                f"{source_name} lacks the plane of frame {frame}, slice {z} and channel {channel}. "
                "Copy it again, or export the planes that it has as one stack."
            )
        frame_count -= 1
        notes["end"] = f"The last time point of {source_name} is unfinished, and is left out."
    elif frame_count < planned_frame_count:
        notes["end"] = f"{source_name} ends after {frame_count} of its {planned_frame_count} time points."
    if metadata.get("times") is not None:
        metadata["times"] = metadata["times"][:frame_count]
    sizes = dict(zip("TZCYX", (frame_count, slice_count, channel_count, *plane_shape), strict=True))
    return build_from_planes(sizes, dtype, lambda *index: read_location(plane_table[index]), notes=notes, **metadata)


def drop_unscanned_frames(image: LazyImage, source_name: str) -> LazyImage:
    """Remove the trailing time points that an interrupted scan allocated and left as zeros.

    Parameters
    ----------
    image : LazyImage
    source_name : str
        Name of the file, for the note on the removed time points.
    """
    scanned_planes = [
        (z, channel)
        for z in {0, image.get_size("Z") - 1}
        for channel in range(image.get_size("C"))
        if image.read_plane(0, z, channel).any()  # an unused channel is zero in every time point
    ]
    planned_count = frame_count = image.get_size("T")
    while frame_count > 1 and not all(image.read_plane(frame_count - 1, *index).any() for index in scanned_planes):
        frame_count -= 1
    if frame_count == planned_count:
        return image
    time_axis = image.axes.index("T")

    def read_region(key: tuple[Any, ...]) -> Array:
        """Read from `image`, and crop the time axis if `key` spans it."""
        if not isinstance(key[time_axis], slice):
            return image.read_region(key)
        output_axis = sum(isinstance(index, slice) for index in key[:time_axis])
        return np.take(image.read_region(key), range(frame_count), output_axis)

    return replace(
        image.add_note("end", f"{source_name} ends after {frame_count} of its {planned_count} time points."),
        shape=(*image.shape[:time_axis], frame_count, *image.shape[time_axis + 1 :]),
        read_region=read_region,
        times=None if image.times is None else image.times[:frame_count],
    )


def flag_default_scale(image: LazyImage, source_name: str, *, has_default_interval: bool | None = None) -> LazyImage:
    """Mark each scale of exactly 1 as a guess, for formats whose writers store 1 for an uncalibrated axis.

    Parameters
    ----------
    image : LazyImage
    source_name : str
        Name of the file, for the notes.
    has_default_interval : bool, optional
        Whether the interval is 1 in the file's time unit. By default, whether it is 1 s.
    """
    if has_default_interval is None:
        times = image.get_frame_times()
        has_default_interval = times is not None and bool(np.all(np.diff(times) == 1))
    defaults = {
        "pixel_size": (image.pixel_size == (1, 1), "a pixel size of 1 µm", Option("pixel_size")),
        "z_step": (image.z_step == 1, "a z step of 1 µm", Option("z_step")),
        "times": (has_default_interval and image.get_size("T") > 1, "a time step of 1", Option("frame_interval")),
    }
    notes = {
        topic: Message(
            t"{source_name} has {value}, which is the default for an uncalibrated axis. If it is wrong, use {option}."
        )
        for topic, (is_default, value, option) in defaults.items()
        if is_default
    }
    return replace(image, notes={**notes, **image.notes})


def select_position(
    source_name: str,
    position_names: Sequence[str],
    requested_index: int | None,
    read_position: Callable[[int], LazyImage],
    candidate_indices: Sequence[int] = (),
) -> LazyImage:
    """Read one of the stage positions, scenes or series of a file.

    Parameters
    ----------
    source_name : str
        Name of the file, for messages.
    position_names : sequence of str
        A name for each position. Names may be empty.
    requested_index : int or None
        The user's choice.
    read_position : callable
        Takes the index of a position.
    candidate_indices : sequence of int
        If the user made no choice and there is exactly one candidate, it is selected. Otherwise the first position
        is returned as a placeholder, with a `position_index` of None.

    Raises
    ------
    StagePositionRequiredError
        If `requested_index` is out of range.
    """
    index = candidate_indices[0] if requested_index is None and len(candidate_indices) == 1 else requested_index
    if not 0 <= (index or 0) < len(position_names):
        raise StagePositionRequiredError(source_name, len(position_names))
    image = read_position(index or 0)
    if len(position_names) == 1:
        return image
    if requested_index is None:
        note = Message(
            t"{source_name} holds {len(position_names)} stage positions, scenes or series, "
            t"and this is number {index or 0}. For another, use {Option('stage_position')}."
        )
        image = image.add_note("stage_position", note)
    return replace(image, position_names=tuple(position_names), position_index=index)


def make_line_scan_error(source_name: str) -> InputError:
    """Return the error for a file named `source_name` that has no YX planes."""
    return InputError(
        f"{source_name} is a line scan, a point scan or a side view, which shows no outlines. Give frame scans."
    )
