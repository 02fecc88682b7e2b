"""Builds a series from an opened image and the options that override its header."""

import logging
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any

from spinetrace.core.errors import InputError
from spinetrace.core.image.corrections.options import CorrectionOptions, FramesInput, NamesInput
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.image.series import PixelSize, Series
from spinetrace.core.messages import Option, join_messages
from spinetrace.io.images import OpenedImage
from spinetrace.io.times import FrameTimes, convert_times, make_even_times, read_times

logger = logging.getLogger("spinetrace")


def build_series(
    image: OpenedImage,
    *,
    pixel_size: PixelSize | None,
    z_step: float | None,
    times: Any,
    frame_interval: float | str | timedelta | None,
    zoom: float | None,
    metadata: Metadata | None = None,
    skip_corrections: NamesInput = None,
    omit_frames: FramesInput = None,
) -> Series:
    """Return the calibrated series, and log the reader's assumptions that no option overrides.

    For each option, None selects the value in the image's header.

    Parameters
    ----------
    image : OpenedImage
        Frames and header values.
    pixel_size : PixelSize or None
        In µm, as one number or as (y, x).
    z_step : float or None
        Distance between slices, in µm.
    times : Any
        Path of a table, or one time per frame. Excludes `frame_interval`.
    frame_interval : float or str or timedelta or None
        Seconds, or text with a unit.
    zoom : float or None
        The prior's zoom, which sets the working grid of generic objects. None for spines.
    metadata : Metadata or None
        Overrides of the acquisition metadata.
    skip_corrections, omit_frames
        As for `spinetrace.track`.

    Raises
    ------
    InputError
        If options conflict, or if the z step of a stack is unknown.
    """
    frame_times = _resolve_times(times, frame_interval, len(image.frames))
    if z_step is not None and "Z" not in image.description.axes:
        raise InputError(
            t"{Option('z_step', z_step)} has no effect, since the image's axes are {image.description.axes}. "
            t"If it has slices, give {Option('axes')}; otherwise omit {Option('z_step')}."
        )
    overrides = {"pixel_size": pixel_size, "z_step": z_step, "times": frame_times}
    notes = [note for topic, note in image.notes_by_topic.items() if overrides.get(topic) is None]
    if notes:
        logger.warning(join_messages(notes))
    z_step = image.z_step if z_step is None else z_step
    start_time = frame_times.start_time if frame_times else None
    series = Series(
        image.frames,
        image.pixel_size if pixel_size is None else pixel_size,
        frame_times.seconds if frame_times else image.times,
        zoom,
        z_step,
        image.other_channels,
        image.metadata.merge_overrides(Metadata(start_time=start_time)).merge_overrides(metadata or Metadata()),
        CorrectionOptions.from_keywords(skip_corrections, omit_frames, len(image.frames)),
    )
    if series.is_stack and z_step is None:
        raise InputError(t"The z step is not known. Give the distance between slices in µm, with {Option('z_step')}.")
    return series


def _resolve_times(times: Any, frame_interval: float | str | timedelta | None, frame_count: int) -> FrameTimes | None:
    """Return the frame times that the options give, or None if neither is given."""
    if times is not None and frame_interval is not None:
        raise InputError(t"Both {Option('times')} and {Option('frame_interval')} were given. Give one of them.")
    if frame_interval is not None:
        return FrameTimes(make_even_times(frame_interval, frame_count))
    if isinstance(times, str | PathLike):
        return read_times(Path(times))
    return None if times is None else convert_times(times)
