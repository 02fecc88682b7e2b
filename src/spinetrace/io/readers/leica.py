"""Leica LIF files, through liffile."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import liffile
import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import (
    build_from_planes,
    drop_unscanned_frames,
    make_line_scan_error,
    select_position,
)
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions
from spinetrace.io.readers.units import convert_to_seconds, convert_voxel_size

open_file = liffile.LifFile


def read_image(file: liffile.LifFile, path: Path, options: ReadOptions) -> LazyImage:
    """Read one series or mosaic tile. If only one has a time axis, it is the default. FLIM series are skipped.

    Parameters
    ----------
    file : liffile.LifFile
    path : Path
    options : ReadOptions

    Raises
    ------
    InputError
        If the series is a line scan, or has axes other than TZCYX and the mosaic's.
    """
    tiles = [(series, tile) for series in file.images if not series.is_flim for tile in range(series.sizes.get("M", 1))]
    names = [f"{series.name}, tile {tile}" if "M" in series.sizes else series.name for series, tile in tiles]
    movie_indices = [index for index, (series, _) in enumerate(tiles) if "T" in series.sizes]
    return select_position(
        path.name, names, options.position_index, lambda index: _read_tile(*tiles[index], path, options), movie_indices
    )


def _read_tile(series: Any, tile: int, path: Path, options: ReadOptions) -> LazyImage:
    """Read the mosaic tile with the index `tile` of a `liffile.LifImage`."""
    sizes = dict(series.sizes)
    if set(sizes) - set("MTZCYX"):
        raise InputError(f"{path.name} is a spectrum, has other loops or is in colour ({sizes}). Export it as TIFF.")
    if list(sizes)[-2:] != ["Y", "X"]:
        raise make_line_scan_error(path.name)
    if series.memory_block.offset + series.nbytes > path.stat().st_size:
        raise EOFError("the pixel data is truncated")

    def get_index(frame: int, z: int = 0, channel: int = 0) -> tuple[int, ...]:
        """Return the index of a plane of this tile, in the axis order of `series`."""
        return tuple({"M": tile, "T": frame, "Z": z, "C": channel}[axis] for axis in series.dims[:-2])

    def read_plane(frame: int, z: int, channel: int) -> Array:
        """Read a plane. A series of one plane has an empty index, and is read at 0."""
        return np.asarray(series.frames[get_index(frame, z, channel) or 0])

    # liffile gives coordinates in the file's units, which are metres and seconds.
    steps = {axis: values[1] - values[0] for axis, values in series.coords.items() if axis in "TZYX"}
    interval = convert_to_seconds(steps.get("T"))
    image = build_from_planes(sizes, series.dtype, read_plane, **convert_voxel_size(steps, "m"), interval=interval)
    timestamps = np.empty(0)
    if series.timestamps is not None:
        timestamps = (series.timestamps - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    plane_count = math.prod(series.shape[:-2])
    if len(timestamps) < plane_count and not options.is_legacy:
        image = drop_unscanned_frames(image, path.name)
    if not len(timestamps):
        return image
    plane_indices = np.arange(plane_count).reshape(series.shape[:-2])
    frame_count, slice_count, channel_count = map(image.get_size, "TZC")
    first_plane_indices = np.array([plane_indices[get_index(frame)] for frame in range(frame_count)])
    last_plane_index = plane_indices[get_index(frame_count - 1, slice_count - 1, channel_count - 1)]
    # There is a timestamp for each plane, for each scan of all channels, or for each time point.
    times = None
    for stride in (1, channel_count, plane_count // sizes.get("T", 1)):
        if last_plane_index // stride < len(timestamps) and (stride == 1 or series.dims[0] == "T"):
            times = (timestamps[first_plane_indices // stride] - timestamps[0]).tolist()
            break
    return replace(image, times=times, start_time=float(timestamps[0]))
