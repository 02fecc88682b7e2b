"""Concatenates images along the time axis."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import build_from_planes
from spinetrace.io.readers.lazy_image import LazyImage


def concatenate_images(images: Sequence[LazyImage], names: Sequence[str], z_offsets: Sequence[int] = ()) -> LazyImage:
    """Concatenate images along T. If they differ in size, the result is float32 and is padded with NaN.

    Parameters
    ----------
    images : sequence of LazyImage
        In order of time.
    names : sequence of str
        A name for each, for messages.
    z_offsets : sequence of int, optional
        For each image, the number of padding slices before its first slice. All other padding is at the end of an axis.

    Raises
    ------
    InputError
        If the images differ in channel count, pixel size or z step.
    """
    _validate_compatibility(images, names)
    first_frames = [0, *itertools.accumulate(image.get_size("T") for image in images)]
    sizes = {"T": first_frames[-1]} | {axis: max(image.get_size(axis) for image in images) for axis in "ZCYX"}
    is_ragged = any(image.get_size(axis) != sizes[axis] for image in images for axis in "ZYX")
    dtype = np.float32 if is_ragged else np.result_type(*{np.dtype(image.dtype) for image in images})

    def locate_plane(frame: int, z: int) -> tuple[LazyImage, int, int]:
        """Return the image that contains `frame`, and the frame and the slice in it."""
        index = bisect.bisect(first_frames, frame) - 1
        return images[index], frame - first_frames[index], z - (z_offsets[index] if z_offsets and is_ragged else 0)

    def pad_plane(plane: Array) -> Array:
        """Pad `plane` to the common size."""
        if not is_ragged:
            return plane
        padded = np.full((sizes["Y"], sizes["X"]), np.nan, np.float32)
        padded[: plane.shape[0], : plane.shape[1]] = plane
        return padded

    def read_plane(frame: int, z: int, channel: int) -> Array:
        """Read a plane, which is empty beyond the slices of its image."""
        image, frame, z = locate_plane(frame, z)
        return pad_plane(image.read_plane(frame, z, channel) if 0 <= z < image.get_size("Z") else np.empty((0, 0)))

    def read_repeats(frame: int, z: int, channel: int) -> list[Array]:
        """Read the repeats of a plane, if its image has them."""
        image, frame, z = locate_plane(frame, z)
        if not (image.read_repeats and 0 <= z < image.get_size("Z")):
            return []
        return list(map(pad_plane, image.read_repeats(frame, z, channel)))

    notes = {topic: note for image in reversed(images) for topic, note in image.notes.items()}
    if is_ragged:
        notes["padding"] = "The time points differ in depth or size, and what the smaller ones lack is unobserved."
    pixel_size = next((image.pixel_size for image in images if image.pixel_size), None)
    uncalibrated_names = [name for name, image in zip(names, images, strict=True) if not image.pixel_size]
    if pixel_size and uncalibrated_names:
        notes["pixel_size"] = f"{uncalibrated_names[0]} has no pixel size, and is given that of the others."
    times = _concatenate_times(images)
    if times and min(np.diff(times), default=0) < 0:
        notes["order"] = "The time stamps do not follow the order of the names, so they are not used."
    has_placeholder = any(image.position_names and image.position_index is None for image in images)
    return build_from_planes(
        sizes,
        dtype,
        read_plane,
        pixel_size=pixel_size,
        z_step=next((image.z_step for image in images if image.z_step), None),
        times=times,
        start_time=0.0 if times else images[0].get_first_frame_time(),
        channel_names=images[0].channel_names,
        channel_metadata=images[0].channel_metadata,
        notes=notes,
        read_repeats=read_repeats if any(image.read_repeats for image in images) else None,
        axes_ambiguity=next((image.axes_ambiguity for image in images if image.axes_ambiguity), None),
        is_greyscale=all(image.is_greyscale for image in images),
        files=tuple(file for image in images for file in image.files),
        position_names=images[0].position_names,
        position_index=None if has_placeholder else images[0].position_index,
    )


def _validate_compatibility(images: Sequence[LazyImage], names: Sequence[str]) -> None:
    """Raise `InputError` if a quantity differs, beyond its relative tolerance, between images that state it."""
    for quantity, values, tolerance in (
        ("number of channels", [image.get_size("C") for image in images], 0),
        ("pixel height in µm", [image.pixel_size and image.pixel_size[0] for image in images], 0.03),
        ("pixel width in µm", [image.pixel_size and image.pixel_size[1] for image in images], 0.03),
        ("z step in µm", [image.get_size("Z") > 1 and image.z_step for image in images], 0.1),
    ):
        stated_values = [(name, value) for name, value in zip(names, values, strict=True) if value]
        for name, value in stated_values[1:]:
            first_name, first_value = stated_values[0]
            if not math.isclose(value, first_value, rel_tol=tolerance):
                raise InputError(
                    f"The {quantity} is {first_value:.4g} in {first_name} but {value:.4g} in {name}. "
                    "Make them equal, or leave one out."
                )


def _concatenate_times(images: Sequence[LazyImage]) -> list[float] | None:
    """Return each frame's seconds on the common clock, or None if any is unknown."""
    times: list[float] = []
    for image in images:
        offsets = image.get_frame_times()
        if image.start_time is None or (offsets is None and image.get_size("T") > 1):
            return None
        times += [image.start_time] if offsets is None else (image.start_time + offsets).tolist()
    return times
